extends: _rhel9
description: RHEL 9.6 with CUDA 13.0

image:
  local: "rhel9-pytorch-nightly:{sha}"
  tag: "rhel9_6_pytorch_nightly_main_git{sha7}_cuda13_0"

toolchain:
  dockerfile: Dockerfile.rhel9
  args:
    CUDA_VERSION: "13.0"
  from_commit:
    - .ci/docker/common/install_cuda.sh
    - .ci/docker/common/install_cusparselt.sh
    - .ci/docker/common/install_magma_conda.sh
    - .ci/docker/common/install_nccl.sh
    - .ci/docker/ci_commit_pins/nccl.txt
    - .ci/docker/ci_commit_pins/nccl-cu13.txt
    - .ci/docker/ci_commit_pins/triton.txt
    - .ci/docker/triton_version.txt
    - .ci/docker/requirements-ci.txt
    - .ci/requirements-ci.txt
    - requirements.txt
    - requirements-build.txt

pins:
  triton:
    repository: https://github.com/triton-lang/triton.git
    pin: .ci/docker/ci_commit_pins/triton.txt
    command: [python, -m, pip, wheel, --no-deps, -w, dist, .]
build:
  # BUILD_ENVIRONMENT stays without "cuda" here. With it, upstream's build.sh compiles FlashAttention
  # two files at a time, for all ten architectures, and installs packages that no test would then have.
  env:
    USE_CUDA: "1"
    USE_SYSTEM_NCCL: "1"
    TORCH_CUDA_ARCH_LIST: 8.0;8.6;8.9;9.0;9.0a;10.0;10.0a;12.0;12.0a;11.0a
  memory_per_job: 4g
  expect: {cuda: "13.0"}

gpu:
  vendor: nvidia
  # Under SELinux, turn on the boolean container_use_devices, or add security_options: [label=disable].

env:
  # With "cuda" in the name, run_test.py shares a GPU among two workers, not three.
  BUILD_ENVIRONMENT: linux-rhel9.6-cuda13.0-py3.12
  TORCHINDUCTOR_CUTLASS_DIR: /pytorch/third_party/cutlass

default_categories: [cpu, inductor, sgpu, mgpu]

nightly_tier: delta
hud: {name: linux-rhel9.6-cuda13.0-py3.12-gcc11-x86_64, runner: linux.rhel96}
