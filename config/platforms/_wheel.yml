# What the platforms for published nightly wheels share. Anyone can build these: they need no compile or registry.
upstream: https://github.com/pytorch/pytorch.git
suite: pytorch
toolchain:
  dockerfile: Dockerfile.wheel
  context: [wheel]
  timeout: 1h
build:
  timeout: 2h
  free_space: 10g
limits: {shm: 16g, pids: -1}
