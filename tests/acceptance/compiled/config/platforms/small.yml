description: Real PyTorch 2.6.0 for the CPU, with no optimiser, which compiles in an hour on two cores
suite: pytorch
image:
  local: "torchrepro-small:{sha}"
  tag: "small_git{sha7}"
toolchain:
  dockerfile: Dockerfile.small
  context: [small]
build:
  command: [python, setup.py, bdist_wheel]
  incremental: [cmake, --build, build, --target, install]
  env:
    CC: /opt/small/clang
    CXX: /opt/small/clang++
    CMAKE_TOOLCHAIN_FILE: /opt/small/toolchain.cmake
    LDFLAGS: -fuse-ld=lld
    BLAS: Generic
    GENERIC_BLAS_LIBRARIES: blas
    ONNX_NAMESPACE: onnx
    USE_SYSTEM_LIBS: "1"
    BUILD_FUNCTORCH: "1"
    BUILD_TEST: "0"
    USE_CUDA: "0"
    USE_DISTRIBUTED: "0"
    USE_FBGEMM: "0"
    USE_ITT: "0"
    USE_KINETO: "0"
    USE_MKLDNN: "0"
    USE_NNPACK: "0"
    USE_NUMA: "0"
    USE_PYTORCH_QNNPACK: "0"
    USE_ROCM: "0"
    USE_XNNPACK: "0"
    USE_XPU: "0"
    # ccache needs the rest to work with precompiled headers.
    USE_PRECOMPILED_HEADERS: "1"
    CFLAGS: -Xclang -fno-pch-timestamp
    CXXFLAGS: -Xclang -fno-pch-timestamp
    CCACHE_DEPEND: "1"
    CCACHE_SLOPPINESS: pch_defines,time_macros,include_file_mtime,include_file_ctime
  free_space: 10g
limits: {shm: 1g}
default_categories: [cpu]
