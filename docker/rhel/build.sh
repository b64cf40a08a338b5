#!/bin/bash
# Compile the checkout in the current folder, and leave torch's wheel as the only one in dist/.
set -euo pipefail

# CMake finds MKL, MPI and MAGMA in the conda environment.
export CMAKE_PREFIX_PATH=$CONDA_PREFIX
# Upstream fails a finished build that was given a bucket and had no sccache.
command -v sccache >/dev/null || unset SCCACHE_BUCKET
bash .ci/pytorch/build.sh
# On ROCm, upstream also builds a Composable Kernel wheel there.
find dist -maxdepth 1 -name '*.whl' ! -name 'torch-*' -delete
