description: A small stand-in for PyTorch that builds in seconds. `torchrepro sample DIR` writes its upstream.
suite: sample
image:
  local: "torchrepro-sample:{sha}"
  tag: "sample_nightly_main_git{sha7}"
toolchain:
  dockerfile: Dockerfile.sample
  from_commit: [.ci/docker/requirements-ci.txt, .ci/docker/ci_commit_pins/triton.txt]
  timeout: 30m
build:
  incremental: [python, -B, tools/build_libtorch.py]
  memory_per_job: 256m
  timeout: 30m
  free_space: 64m
gpu: {vendor: nvidia}
limits: {shm: 256m, pids: -1}
hud: {name: linux-sample, runner: linux.rhel96}
