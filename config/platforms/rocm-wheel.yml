extends: _wheel
description: Last night's published ROCm wheel, with no compile.
# Upstream feeds only its two newest ROCm indexes, so this needs a bump a few times a year.
wheel: {index: https://download.pytorch.org/whl/nightly/rocm10.1}
image: {local: "torchrepro-rocm-wheel:{sha}", tag: "wheel_nightly_git{sha7}_rocm"}
build: {expect: {hip: "7"}, free_space: 50g} # ROCm 10.1 has HIP 7.16.
gpu: {vendor: amd, groups: [video, render], security_options: [seccomp=unconfined]}
limits: {shm: host}
env: {BUILD_ENVIRONMENT: linux-wheel-rocm, PYTORCH_TEST_WITH_ROCM: "1"}
categories: {inductor: {max_gpus: 1}}
default_categories: [inductor, sgpu, mgpu]
may_run_nothing:
  inductor/test_cpu_repro: run_test.py drops it on ROCm
