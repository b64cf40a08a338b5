# The suite of --project: its own pytest tests, with no GPU, one, or all. The project says where they are.
categories:
  cpu: {timeout: 2h, min_gpus: 0, max_gpus: 0}
  sgpu: {timeout: 2h, min_gpus: 1, max_gpus: 1}
  mgpu: {timeout: 2h, min_gpus: 2, max_gpus: all}
