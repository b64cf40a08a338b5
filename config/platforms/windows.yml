# This platform has never run on Windows. docs/your-own-ci.md says what a runner needs.
description: Windows with CUDA, built and tested by PyTorch's own scripts on a prepared runner
upstream: https://github.com/pytorch/pytorch.git
suite: pytorch
engine: host
image: {local: "windows-pytorch:{sha}", tag: "windows_{sha7}"}

build:
  command: [bash, .ci/pytorch/win-build.sh]
  env: &toolkit
    BUILD_ENVIRONMENT: win-vs2022-cuda-py3 # The scripts pick their branches by substrings of this name.
    USE_CUDA: "1"
    CUDA_VERSION: "13.0"
    TORCH_CUDA_ARCH_LIST: 8.9;12.0 # One wheel serves every test cell.
    VC_PRODUCT: BuildTools
    VC_YEAR: "2022"
    INSTALL_WINDOWS_SDK: "0"
    PYTORCH_FINAL_PACKAGE_DIR: /pytorch/package # The default is shared by all jobs on a runner.
  memory_per_job: 4g
  free_space: 60g
  expect: {cuda: "13.0"}

gpu: {vendor: nvidia}
env: *toolkit
full_tier_script: [bash, .ci/pytorch/win-test.sh]
nightly_tier: full
default_categories: [sgpu]
categories:
  sgpu: {shards: 5, timeout: 210m}

hud: {name: windows-cuda, runner: rtx}
runner: [rtx-build]
matrix:
  builds:
    py312-cu130: {runner: [py312, cu130]}
    py313-cu132:
      runner: [py313, cu132]
      build: {env: {CUDA_VERSION: "13.2"}, expect: {cuda: "13.2"}}
      env: {CUDA_VERSION: "13.2"}
  tests:
    sm89: {runner: [rtx-40x0-test], env: {TORCH_CUDA_ARCH_LIST: "8.9"}}
    sm120: {runner: [rtx-50x0-test], env: {TORCH_CUDA_ARCH_LIST: "12.0"}}
