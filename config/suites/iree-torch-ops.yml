# Single torch operators, compiled and run by IREE. Add a category for each further target.
extends: _iree
external:
  paths: [torch_ops]
  requirements: [torch_ops/requirements.txt]
  test_timeout: 30
  args: [-rpfE, --durations=20, --report-log=/torchrepro/results/report-log.json]
categories:
  cpu:
    config_files: [iree/cpu.json]
    args: [--config-files=/torchrepro/config/iree/cpu.json]
  gfx942:
    min_gpus: 1
    max_gpus: 1
    config_files: [iree/gfx942.json]
    args: [--config-files=/torchrepro/config/iree/gfx942.json]
