extends: _wheel
description: Last night's published CUDA 13.0 wheel, with no compile.
wheel: {index: https://download.pytorch.org/whl/nightly/cu130}
image: {local: "torchrepro-cuda-wheel:{sha}", tag: "wheel_nightly_git{sha7}_cuda13_0"}
build: {expect: {cuda: "13.0"}, free_space: 25g}
gpu: {vendor: nvidia}
# run_test.py gives a CUDA build fewer workers, so that they fit on the GPU.
env: {BUILD_ENVIRONMENT: linux-wheel-cuda13.0}
