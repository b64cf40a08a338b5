extends: _wheel
description: Last night's published wheel for the newest CUDA, with no compile.
# {cuda} is the newest CUDA for which PyTorch publishes nightly wheels. To pin one, write its name, such as cu132.
wheel: {index: "https://download.pytorch.org/whl/nightly/{cuda}"}
image:
  local: "torchrepro-cuda-wheel:{sha}"
  tag: "wheel_nightly_git{sha7}_cuda"
  old_tags: ["wheel_nightly_git{sha7}_cuda13_0"]
build: {free_space: 25g}
gpu: {vendor: nvidia}
# run_test.py gives a CUDA build fewer workers, so that they fit on the GPU.
env: {BUILD_ENVIRONMENT: linux-wheel-cuda}
