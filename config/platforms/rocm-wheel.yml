extends: _wheel
description: Last night's published wheel for the newest ROCm, with no compile.
# {rocm} is the newest ROCm for which PyTorch publishes nightly wheels. To pin one, write its name, such as rocm10.1.
wheel: {index: "https://download.pytorch.org/whl/nightly/{rocm}"}
image: {local: "torchrepro-rocm-wheel:{sha}", tag: "wheel_nightly_git{sha7}_rocm"}
build: {free_space: 50g}
gpu: {vendor: amd, groups: [video, render], security_options: [seccomp=unconfined]}
limits: {shm: host}
env: {BUILD_ENVIRONMENT: linux-wheel-rocm, PYTORCH_TEST_WITH_ROCM: "1"}
categories: {inductor: {max_gpus: 1}}
default_categories: [inductor, sgpu, mgpu]
may_run_nothing:
  inductor/test_cpu_repro: run_test.py drops it on ROCm
