extends: _wheel
description: Last night's published ROCm wheel, with no compile.
wheel: {index: https://download.pytorch.org/whl/nightly/rocm7.2}
image: {local: "torchrepro-rocm-wheel:{sha}", tag: "wheel_nightly_git{sha7}_rocm"}
build: {expect: {hip: "7"}, free_space: 50g}
gpu: {vendor: amd, groups: [video, render], security_options: [seccomp=unconfined]}
limits: {shm: host}
env: {BUILD_ENVIRONMENT: linux-wheel-rocm, PYTORCH_TEST_WITH_ROCM: "1"}
categories: {inductor: {max_gpus: 1}}
default_categories: [inductor, sgpu, mgpu]
may_run_nothing:
  inductor/test_cpu_repro: run_test.py drops it on ROCm
