# What the RHEL 9.6 platforms share. docs/reference/config.md lists the keys.
upstream: https://github.com/pytorch/pytorch.git
registry: quay.io/aipcc/pytorch
suite: pytorch

toolchain:
  context: [rhel]
  args:
    RHEL_VERSION: "9.6"
    PYTHON_VERSION: "3.12"
    CCACHE_VERSION: "4.14"
    MINIFORGE_VERSION: 26.7.2-0
    MINIFORGE_SHA256: 281b0ac7d550802efc81af633225a5e6116d29ae72f3ab4eae7168c3931a4c05
  # A RHEL subscription is optional. Without one the packages come from UBI, which lacks numactl-devel, so PyTorch may
  # be built without NUMA support. One build step registers and unregisters, and no layer or log keeps the secrets.
  # After a SIGKILL in that step, remove its system from the Red Hat console yourself.
  secrets:
    subscription_key: RHEL_SUBSCRIPTION_ACTIVATION_KEY
    subscription_org: RHEL_SUBSCRIPTION_ORG_ID
  timeout: 4h

build:
  command: [bash, /opt/toolchain/build.sh]
  incremental: [bash, /opt/toolchain/incremental.sh]
  env:
    # Upstream's build.sh picks its branches by substrings of this name. With "gcc", it rewires /usr/bin/cc.
    BUILD_ENVIRONMENT: linux-rhel9.6-py3.12
    CFLAGS: -mf16c -mavx2 # for float16
    CXXFLAGS: -mf16c -mavx2
    LDFLAGS: -fuse-ld=lld
    USE_CUDA: "0"
    USE_ROCM: "0"
    USE_MPI: "1"
  outputs:
    # run_test.py spreads a long file over processes by these times, so they travel with the image.
    - .additional_ci_files/*.json
    # Tests look for this one in the build tree; the other test libraries are in the wheel.
    - build/lib/libnnapi_backend.so
  memory_per_job: 3g
  max_jobs: 56
  timeout: 10h
  free_space: 40g

# podman's defaults, 64 MB of shared memory and 2048 processes, are too little for data loaders and collectives.
limits: {shm: 16g, pids: -1}
