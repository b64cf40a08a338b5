# PyTorch's tests, named as test/run_test.py names them.
#
# In the full tier a test belongs to the last category whose `match` fits it, and runs again wherever `also`
# fits. The lists under `also` and `cuda_only` are derived from the sources of PyTorch 2.6.0, plus newer files.
extends: _categories

categories:
  cpu:
    sanity: [test_dlpack, test_type_promotion, nn/test_init]
    critical: [test_torch, test_autograd, test_linalg, test_sparse, test_unary_ufuncs, test_binary_ufuncs]
    match: ["*"]

  inductor:
    sanity: [dynamo/test_modules, export/test_unflatten, inductor/test_config]
    critical: [inductor/test_torchinductor, inductor/test_cpu_repro]
    match: [inductor/*, dynamo/*, export/*, functorch/*, higher_order_ops/*]

  sgpu:
    sanity: [test_shape_ops, test_sort_and_select, nn/test_dropout]
    critical: [test_nn, test_torch, test_cuda, test_ops, test_unary_ufuncs, test_binary_ufuncs, test_autograd]
    match: [test_cuda*, test_*_cuda, test_jiterator, test_numba_integration, test_sparse_semi_structured]
    also: [
      # Files that instantiate their cases for each device.
      export/test_hop, functorch/test_aotdispatch, functorch/test_eager_transforms, functorch/test_ops,
      functorch/test_vmap, nn/test_convolution, nn/test_dropout, nn/test_embedding, nn/test_multihead_attention,
      nn/test_parametrization, nn/test_pooling, profiler/test_execution_trace, profiler/test_memory_profiler,
      test_autograd, test_binary_ufuncs, test_complex, test_content_store, test_custom_ops, test_dataloader,
      test_decomp, test_dlpack, test_expanded_weights, test_fake_tensor, test_foreach,
      test_functionalization_of_rng_ops, test_indexing, test_jit_fuser_te, test_legacy_vmap, test_linalg,
      test_masked, test_maskedtensor, test_meta, test_modules, test_native_mha, test_nestedtensor, test_nn,
      test_numpy_interop, test_ops, test_ops_*, test_optim, test_prims, test_python_dispatch, test_reductions,
      test_scatter_gather_ops, test_schema_check, test_segment_reductions, test_serialization, test_shape_ops,
      test_sort_and_select, test_sparse, test_sparse_csr, test_spectral_ops, test_tensor_creation_ops, test_testing,
      test_torch, test_transformers, test_type_promotion, test_unary_ufuncs, test_utils, test_view_ops,
      # Files with cases that are skipped without a GPU.
      distributions/test_distributions, dynamo/test_activation_checkpointing, dynamo/test_ctx_manager,
      dynamo/test_repros, functorch/test_control_flow, inductor/test_benchmark_fusion, inductor/test_binary_folding,
      inductor/test_codecache, inductor/test_compiled_autograd, inductor/test_compiled_optimizers,
      inductor/test_control_flow, inductor/test_efficient_conv_bn_eval, inductor/test_flex_*, inductor/test_foreach,
      inductor/test_fused_attention, inductor/test_inductor_freezing, inductor/test_minifier*,
      inductor/test_mmdecomp, inductor/test_torchinductor, inductor/test_torchinductor_*dynamic_shapes,
      inductor/test_torchinductor_opinfo, profiler/test_profiler, test_autocast, test_cpp_extensions_jit,
      test_flop_counter, test_jit_autocast, test_multiprocessing,
      dynamo/test_callback, dynamo/test_debug_utils, dynamo/test_deviceguard, dynamo/test_higher_order_ops,
      dynamo/test_logging, dynamo/test_minifier, dynamo/test_misc, dynamo/test_structured_trace,
      inductor/test_benchmarking, inductor/test_custom_lowering, inductor/test_distributed_patterns,
      inductor/test_external_callables, inductor/test_torchinductor_codegen_config_overrides,
      profiler/test_profiler_tree, test_jit, test_out_dtype_op, test_proxy_tensor, test_tensorexpr,
      inductor/test_*cutedsl*, inductor/test_*flydsl*, nn/attention/*, python_native/*,
    ]

  mgpu:
    sanity: [test_cuda_multigpu, distributed/test_c10d_object_collectives]
    critical: [distributed/test_c10d_common, distributed/test_c10d_nccl, distributed/test_distributed_spawn]
    match: [distributed/*, test_cuda_multigpu, test_cuda_primary_ctx]

cuda_only: [
  # Fails without a CUDA driver.
  test_overrides,
  # These run nothing, or next to nothing, without a GPU.
  dynamo/test_cudagraphs*, functorch/test_ac, inductor/test_aot_inductor, inductor/test_aot_inductor_custom_ops,
  inductor/test_aot_inductor_package, inductor/test_autoheuristic, inductor/test_b2b_gemm, inductor/test_ck_backend,
  inductor/test_combo_kernels, inductor/test_cooperative_reductions, inductor/test_coordinate_descent_tuner,
  inductor/test_cuda*, inductor/test_cutlass*, inductor/test_decompose_mem_bound_mm, inductor/test_dependencies,
  inductor/test_fp8, inductor/test_gpu_*, inductor/test_group_batch_fusion, inductor/test_inductor_utils,
  inductor/test_inplacing_pass, inductor/test_kernel_benchmark, inductor/test_layout_optim,
  inductor/test_loop_ordering, inductor/test_max_autotune*, inductor/test_memory, inductor/test_memory_planning,
  inductor/test_metrics, inductor/test_move_constructors_to_*, inductor/test_multi_kernel,
  inductor/test_op_dtype_prop, inductor/test_pad_mm, inductor/test_padding, inductor/test_pattern_matcher,
  inductor/test_perf, inductor/test_profiler, inductor/test_scatter_optimization, inductor/test_select_algorithm,
  inductor/test_snode_runtime, inductor/test_split_cat_fx_passes, inductor/test_torchinductor_strided_blocks,
  inductor/test_triton_heuristics, inductor/test_triton_kernels, inductor/test_triton_syntax,
  inductor/test_triton_wrapper, inductor/test_unbacked_symints,
  dynamo/test_compiler_bisector, inductor/test_analysis, inductor/test_deterministic, inductor/test_fxir_backend,
  inductor/test_inductor_annotations, inductor/test_mix_order_reduction, inductor/test_native_matmul,
  inductor/test_nested_reduction, inductor/test_static_*_launcher, inductor/test_torchinductor_opinfo_properties,
  inductor/test_user_streams, profiler/test_cupti*, profiler/test_cuspy*, test_compile_benchmark_util,
]

never:
  cpp/*: run_test.py drops it without --cpp
  onnx/*: run_test.py drops it without --onnx
  optim/test_lrscheduler: it only prints a hint; test_optim runs its cases
  optim/test_optim: it only prints a hint; test_optim runs its cases
  optim/test_swa_utils: it only prints a hint; test_optim runs its cases
  functorch/test_dims: run_test.py drops it on Python 3.12 and newer
  functorch/test_memory_efficient_fusion: run_test.py drops it on Python 3.12 and newer
  functorch/test_parsing: run_test.py drops it on Python 3.12 and newer
  functorch/test_rearrange: run_test.py drops it on Python 3.12 and newer
  inductor/test_aot_inductor_utils: it holds helpers and no cases
  inductor/test_halide: it needs Halide, which the images lack
  inductor/test_smoke: it runs nothing on a GPU above compute capability 5, or without one
  inductor/test_triton_cpu_backend: it needs Triton's CPU backend, which the images lack
  inductor/test_xpu_*: it needs an Intel GPU
  test_ci_sanity_check_fail: it checks upstream's CI, and must fail there
  profiler/test_xpu_*: it needs an Intel GPU
  test_mps: it needs an Apple GPU
  test_xpu*: it needs an Intel GPU
  xpu/*: it needs an Intel GPU

# Upstream CI's times of 2026-08-22, from stats/test-times.json in pytorch/test-infra
# (BSD; Facebook, Inc. and its affiliates).
known_durations:
  distributed/_tensor/test_dtensor_ops: 55m
  distributed/rpc/test_tensorpipe_agent: 30m
  distributed/tensor/test_dtensor_ops: 55m
  distributed/test_c10d_nccl: 35m
  distributed/test_distributed_spawn: 75m
  functorch/test_aotdispatch: 26m
  functorch/test_ops: 41m
  inductor/test_aot_inductor: 63m
  inductor/test_cpu_cpp_wrapper: 36m
  inductor/test_cpu_repro: 29m
  inductor/test_cpu_select_algorithm: 116m
  inductor/test_flex_attention: 36m
  inductor/test_max_autotune: 26m
  inductor/test_torchinductor: 26m
  inductor/test_torchinductor_dynamic_shapes: 29m
  inductor/test_torchinductor_opinfo: 128m
  inductor/test_torchinductor_opinfo_properties: 85m
  test_meta: 25m
  test_ops: 69m
  test_quantization: 37m

sanity_gate:
  smoke_file: test_torch
  smoke_filter: test_numel or test_element_size or test_is_set_to or test_copy_broadcast

# For the delta tier, where neither names nor imports show the link: a change in `paths` makes `tests` likelier.
selection_rules:
  # Whatever traces a program runs on meta kernels, decompositions and derivative formulas.
  - paths: [torch/_meta_registrations.py, torch/_decomp/*, torch/_subclasses/fake*, tools/autograd/*,
      torch/csrc/autograd/FunctionsManual.*]
    tests: [functorch/test_aotdispatch, test_proxy_tensor]
  - paths: [torch/_decomp/*]
    tests: [inductor/test_torchinductor]
  - paths: [torchgen/*, tools/autograd/*]
    tests: [test_torch, test_autograd, test_ops, test_dispatch, test_public_bindings]
  - paths: [.ci/docker/*triton*]
    tests: [inductor/test_torchinductor, inductor/test_triton_*, inductor/test_cuda_repro, inductor/test_max_autotune]
  - paths: ["*nccl*", third_party/gloo, third_party/tensorpipe]
    tests: [distributed/test_c10d_*, distributed/test_nccl, distributed/test_store]
  - paths: [third_party/cutlass, third_party/cudnn_frontend, third_party/flash-attention, third_party/composable_kernel]
    tests: [test_transformers, test_matmul_cuda, nn/test_convolution]
  - paths: [third_party/fbgemm, third_party/XNNPACK, third_party/ideep, third_party/sleef]
    tests: [test_quantization, test_mkldnn, test_xnnpack_integration, test_unary_ufuncs]
  - paths: [third_party/kineto]
    tests: [profiler/*]
