#!/bin/sh
# Runs in a Debian 13 container: turn the source package in this folder into pytorch/, a tree that compiles
# against Debian's libraries, packs an ordinary wheel, and takes an hour on two cores.
set -eu
apt-get update -q
apt-get install -qy --no-install-recommends flatbuffers-compiler patch xz-utils

mkdir pytorch packaging
tar -xf pytorch_2.6.0*.orig.tar.xz -C pytorch --strip-components=1 --no-same-owner
tar -xf pytorch_2.6.0*.debian.tar.xz -C packaging --strip-components=1 --no-same-owner
cd pytorch
mkdir debian
cp -rL ../packaging/kineto ../packaging/pocketfft debian/

# Debian's patches find the system's libraries. Those that serve its own packages are taken back.
tar -cf ../upstream.tar version.txt tools/generate_torch_version.py tools/setup_helpers/cmake.py
grep -v '^#' ../packaging/patches/series | while read -r name; do
  patch --silent --no-backup-if-mismatch -p1 <"../packaging/patches/$name"
done
tar -xf ../upstream.tar
sed -i '/CMAKE_VERBOSE_MAKEFILE/d; /^option(HAVE_SOVERSION/s/ ON)/ OFF)/' CMakeLists.txt
# shellcheck disable=SC2016
sed -i 's/^set(CMAKE_INSTALL_RPATH "")/set(CMAKE_INSTALL_RPATH "${_rpath_portable_origin}")/' cmake/Dependencies.cmake
(cd torch/csrc/jit/serialization && flatc --cpp --gen-mutable --scoped-enums mobile_bytecode.fbs)

# Large precompiled headers cut a typical file from 25 s to 2 s.
printf '#include <%s>\n' ATen/ATen.h ATen/core/dispatch/Dispatcher.h torch/library.h \
  torch/csrc/autograd/function.h torch/csrc/jit/ir/ir.h >>aten/src/ATen/core/ATen_pch.h
printf '#include <%s>\n' torch/csrc/python_headers.h ATen/ATen.h torch/csrc/utils/pybind.h \
  torch/csrc/utils/python_arg_parser.h torch/csrc/jit/ir/ir.h >torch/csrc/python_pch.h
sed -i 's|CXX>:ATen/ATen.h>|CXX>:torch/csrc/python_pch.h>|' torch/CMakeLists.txt
