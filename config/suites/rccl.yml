# PyTorch's c10d tests against a freshly built RCCL, for the platform rocm-wheel.
libraries:
  names: [librccl]
  probe: import torch; print(torch.cuda.nccl.version())
artifacts: "*rccl*"

limits: {shm: host, memlock: unlimited}
gpu_groups: [video, "110", "992", "993"] # the group render has another id on each of TheRock's runners

env:
  CONTINUE_THROUGH_ERROR: "True"
  NCCL_DEBUG: INFO
  TORCH_NCCL_ASYNC_ERROR_HANDLING: "1"
  TORCH_NCCL_BLOCKING_WAIT: "1"

categories:
  mgpu:
    timeout: 1h
    min_gpus: 2
    max_gpus: all
    # --tier smoke
    sanity: [distributed/test_c10d_nccl, distributed/test_c10d_ops_nccl]
    sanity_filters:
      distributed/test_c10d_nccl: test_init_wo_backend_str or test_nccl_barrier or test_all_reduce_coalesced_nccl
      distributed/test_c10d_ops_nccl: broadcast_ops or reduce_ops or gather_ops or scatter_ops or test_send_recv
    # --tier all
    critical: [distributed/test_c10d_nccl, distributed/test_c10d_ops_nccl]
