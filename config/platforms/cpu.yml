extends: _rhel9
description: RHEL 9.6 with no accelerator

image:
  local: "rhel9-pytorch-cpu-experimental:{sha}"
  tag: "rhel9_6_pytorch_nightly_main_git{sha7}_cpu"
  old_tags: ["rhel9_6_pytorch_nightly_main_git{sha7}_cpu_experimental"]

toolchain:
  dockerfile: Dockerfile.rhel9-cpu
  from_commit:
    - .ci/docker/requirements-ci.txt
    - .ci/requirements-ci.txt
    - requirements.txt
    - requirements-build.txt

env:
  BUILD_ENVIRONMENT: linux-rhel9.6-py3.12

default_categories: [cpu, inductor]

hud: {name: linux-rhel9.6-cpu-py3.12-x86_64, runner: linux.rhel96-cpu}
