# Whole models, compiled and run by IREE: those that the suite's repository describes as examples.
extends: _iree
external:
  paths: [torch_models]
  requirements: [torch_models/requirements.txt]
  test_timeout: 20m
  cache: iree-models
  summaries: [job_summary.md]
  args:
    - --durations=0
    - --log-cli-level=info
    - --test-file-directory=/suite/torch_models/examples
    - --module-directory=/suite/torch_models/examples
    - --external-file-directory=/suite/torch_models/examples
    - --artifact-directory=/torchrepro/cache
    - --job-summary-path=/torchrepro/results
categories:
  cpu: {timeout: 6h, markers: cpu}
  gfx942: {timeout: 6h, markers: gfx942 or mi325, min_gpus: 1, max_gpus: 1}
