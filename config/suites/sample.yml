# The test files of the sample upstream, which `torchrepro sample DIR` writes.
extends: _categories
sanity_gate: {smoke_file: test_torch, smoke_filter: test_add}
cuda_only: [test_cuda]
categories:
  cpu:
    sanity: [test_torch]
    critical: [test_torch, test_autograd, test_nn, test_dataloader]
    match: ["*"]
  inductor:
    sanity: [inductor/test_torchinductor]
    critical: [inductor/test_torchinductor]
    match: ["inductor/*"]
  sgpu:
    sanity: [test_torch]
    critical: [test_cuda, test_ops, test_torch]
    match: ["test_cuda*"]
    also: [test_ops, test_torch]
  mgpu:
    sanity: [distributed/test_c10d_common]
    critical: [distributed/test_c10d_common, distributed/test_distributed_spawn]
    match: ["distributed/*"]
