# The four categories, in the order in which they run. A timeout applies to each test command.
# A budget is what the delta tier may add to the critical tests; the whole suite takes 30 hours.
env:
  CONTINUE_THROUGH_ERROR: "True"

categories:
  cpu: {timeout: 2h, budget: 2h, min_gpus: 0, max_gpus: 0, env: {}}
  inductor: {timeout: 2h, budget: 2h, min_gpus: 0, max_gpus: 0, env: {}}
  # Without the filter, a GPU run repeats every CPU variant. ROCm's device is also called cuda.
  sgpu: {timeout: 2h, budget: 2h, min_gpus: 1, max_gpus: 1, env: {PYTORCH_TESTING_DEVICE_ONLY_FOR: cuda}}
  mgpu: {timeout: 12h, budget: 3h, min_gpus: 2, max_gpus: all, env: {PYTORCH_TESTING_DEVICE_ONLY_FOR: cuda}}
