extends: _rhel9
description: RHEL 9.6 with ROCm 7.14.0

image:
  local: "rhel9-pytorch-rocm-nightly:{sha}"
  tag: "rhel9_6_pytorch_nightly_main_git{sha7}_rocm7_14_0"

toolchain:
  dockerfile: Dockerfile.rhel9-rocm
  args:
    ROCM_VERSION: 7.14.0
    ROCM_SHA256: "" # to pin the archive, copy rocm.sha256 from a built image's /etc/torchrepro/resolved.txt
  from_commit:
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
  env:
    BUILD_ENVIRONMENT: linux-rhel9.6-rocm7.14-py3.12 # without "rocm", the sources are not hipified
    USE_ROCM: "1"
    USE_MSLK: "0" # as upstream does with this kind of ROCm
    PYTORCH_ROCM_ARCH: gfx90a;gfx942;gfx950;gfx1100
    HIP_CLANG_LAUNCHER: ccache # for commits that compile through FindHIP, which ignores CMake's launcher
  memory_per_job: 4g
  expect: {hip: "7.14"}

gpu:
  vendor: amd
  groups: [video, render]
  security_options: [seccomp=unconfined]

limits: {shm: host} # rootless HSA reports "Memory in use" in a private IPC namespace

env:
  BUILD_ENVIRONMENT: linux-rhel9.6-rocm7.14-py3.12
  PYTORCH_TEST_WITH_ROCM: "1"

categories:
  inductor: {max_gpus: 1} # a GPU if there is one

default_categories: [inductor, sgpu, mgpu]

may_run_nothing:
  inductor/test_cpu_repro: run_test.py drops it on ROCm

hud: {name: linux-rhel9.6-rocm7.14-py3.12-gcc11-x86_64, runner: linux.rhel96-rocm}
