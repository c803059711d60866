"""Every change that we make to PyTorch or Triton, under the feature that it serves.

None is made at import, and none outlasts the call that needs it. Ask the feature first, and do without it if need be:

    if GRAPH_CACHE.is_available():                # or `require()`, which raises `Misfit`
        with FIND_ENTRY.replaced(find): ...       # `find` takes the original, and then its arguments

`tests/compat/test_patches.py` breaks each in turn.
"""

from __future__ import annotations

from gk_backend.compat.patch_kinds import Feature, Function, Kernel, Patch, Setting, Variable

_AOT = "torch._functorch._aot_autograd"
_AOT_CONFIG = "torch._functorch.config"

# Without these, a traced graph could give other results than eager: `eager_strides.py`, `composites.py`, `aot.py`.
TRACING = Feature("graphs run in eager, without generated kernels")
_DISPATCHED = "self, func, types, args, kwargs"
FAKE_OP = Function(TRACING, "torch._subclasses.fake_tensor:FakeTensorMode.dispatch", _DISPATCHED)
FUNCTIONAL_OP = Function(
    TRACING, "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__", _DISPATCHED
)
WRAP_COMPILED = Function(
    TRACING, f"{_AOT}.runtime_wrappers:RuntimeWrapper.post_compile", "self, compiled_fn, *runtime_metadata*"
)
BACKWARD_AUTOCAST = Setting(TRACING, f"{_AOT_CONFIG}:backward_pass_autocast")
ONE_HOT = Kernel(TRACING, "torch.ops:aten.one_hot.default", "self, num_classes")
MASKED_SELECT_BACKWARD = Kernel(TRACING, "torch.ops:aten.masked_select_backward.default", "grad, input, mask")
SPARSE_ROWS = Kernel(
    TRACING, "torch.ops:aten.embedding_sparse_backward.default", "grad, indices, num_weights, padding_idx, scale*"
)
TAKING_ANY_DTYPE = [
    Kernel(TRACING, f"torch.ops:aten.{name}.default", "self, *")
    for name in ("hardshrink", "softshrink", "multi_margin_loss", "multilabel_margin_loss_forward")
]
#: Each resize by factors, by size, and backward.
RESIZES = [
    (
        Kernel(TRACING, f"torch.ops:aten.{name}.vec", f"input, output_size, {corners}scale_factors"),
        Kernel(TRACING, f"torch.ops:aten.{name}.default", f"self, output_size, {corners}scales*"),
        Kernel(TRACING, f"torch.ops:aten.{name}_backward.default", "grad_output, output_size, input_size, *"),
    )
    for name, corners in (
        *((f"{kind}{rank}d", "") for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
        *((f"upsample_{kind}", "align_corners, ") for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    )
]
_FORMULAS = "torch._decomp.decompositions"
RESIZED_SIZE = Patch(TRACING, f"{_FORMULAS}:upsample_compute_output_size", "input_size, output_size, scale_factors")
RESIZE_STEP = Patch(TRACING, f"{_FORMULAS}:_compute_scale", "in_size, out_size, align_corners, scale")
RESIZE_SOURCE = Patch(TRACING, f"{_FORMULAS}:_compute_source_index", "scale, dst_index, align_corners")

# `restart.py`
RESTART = Feature("a function runs in eager if it has strides that Dynamo has wrong")
TRACE_ATTEMPT = Function(RESTART, "torch._dynamo.convert_frame:transform_code_object", "code, transformations*")
#: The only kind of restart that Dynamo takes from a backend.
RESTART_SIGNAL = Patch(RESTART, "torch._dynamo.exc:TensorifyScalarRestartAnalysis", "args, restart_reason")
FORGET_BRANCHES = Patch(RESTART, "torch._dynamo.symbolic_convert:SpeculationLog.clear", "self")
CALL_METHOD = Function(RESTART, "torch._dynamo.variables.tensor:TensorVariable.call_method", "self, tx, name, *")

# Without these, forward could save what eager does not: `partitioner.py`.
TRAINING = Feature("graphs that need gradients run in eager, without generated kernels")
SPLIT_JOINT = Function(
    TRAINING, "torch._functorch.partitioners:_extract_fwd_bwd_modules", "joint_module, saved_values, saved_sym_nodes, *"
)
MERGE_DUPLICATES = Setting(TRAINING, f"{_AOT_CONFIG}:cse")

# `decomp.py`. Tracing itself sets this variable for the whole process.
RECOMPUTE_HINTS = Feature("a log-softmax may save more for backward")
NODE_NOTES = Variable(RECOMPUTE_HINTS, "torch.fx.traceback:current_meta")

# `aot.py`
EARLY_BACKWARD = Feature("compiled graphs are not cached, and `explain` shows no backward graph")
COMPILE_BACKWARD_NOW = Setting(EARLY_BACKWARD, f"{_AOT_CONFIG}:force_non_lazy_backward_lowering")

# `call_site.py`
QUICK_CALLS = Feature("each call of a graph takes a few microseconds longer")
NAME_OVERHEAD = Setting(QUICK_CALLS, "torch._dynamo.config:record_runtime_overhead")
AFTER_FRAME = Patch(QUICK_CALLS, "torch._dynamo.output_graph:OutputGraph.add_cleanup_hook", "self, fn")

# `aot_cache.py`
GRAPH_CACHE = Feature("compiled graphs are not cached")
_CACHE = f"{_AOT}.autograd_cache"
BUNDLE_ENTRIES = Setting(GRAPH_CACHE, f"{_AOT_CONFIG}:bundled_autograd_cache")
KEY_TAG = Setting(GRAPH_CACHE, "torch.compiler.config:cache_key_tag")
FIND_ENTRY = Function(
    GRAPH_CACHE,
    f"{_CACHE}:AOTAutogradCache.find_guarded_entry",
    "cls, key, local, remote_cache, evaluate_guards, hints",
)
ADD_ENTRY = Function(GRAPH_CACHE, f"{_CACHE}:AOTAutogradCache._write_to_local_cache", "key, content")
ENTRY_GUARDS = Function(GRAPH_CACHE, f"{_CACHE}:AOTAutogradCache.generate_guards_expression", "cls, cache_info")
BYPASS_CACHE = Patch(GRAPH_CACHE, f"{_CACHE}:BypassAOTAutogradCache")
CACHED_RESULT = Patch(GRAPH_CACHE, "torch._inductor.output_code:OutputCode")
CACHED_COMPILER = Patch(GRAPH_CACHE, f"{_AOT}.schemas:SerializableAOTDispatchCompiler", "output_code_ty, compiler_fn")

# The full key imports Inductor's code generators and hashes the files of PyTorch and Triton: `aot_cache.py`.
QUICK_KEY = Feature("the first compilation in a process takes a second or two longer")
CACHE_KEY = Function(QUICK_KEY, f"{_CACHE}:autograd_cache_key", "*")
REGISTER_GENERATORS = Function(QUICK_KEY, "torch._inductor.codecache:init_backend_registration", "")
DESCRIBE_GRAPH = Function(QUICK_KEY, "torch._inductor.codecache:FxGraphHashDetails.__init__", "self, *")
HASH_TORCH = Function(QUICK_KEY, "torch._inductor.codecache:torch_key", "")
DESCRIBE_SYSTEM = Function(QUICK_KEY, "torch._inductor.codecache:CacheBase.get_system", "")
DESCRIBE_CHOICES = Function(QUICK_KEY, "torch._inductor.config:_cache_config_serializer", "config", may_be_absent=True)

# `dynamo.py`
TRIAL_RUNS = Feature("Dynamo remembers the calls that `explain` and `profile` make, and may compile again after them")
CHOOSE_BACKEND = Function(TRIAL_RUNS, "torch._dynamo.eval_frame:_callback_from_stance", "callback")
COUNT_FRAMES = Function(TRIAL_RUNS, "torch._dynamo.eval_frame:set_fullgraph_compiled_frame_count", may_be_absent=True)
WRAP_BACKEND = Patch(TRIAL_RUNS, "torch._dynamo.eval_frame:get_compiler_fn", "compiler_fn")
CLONE_CONVERTER = Patch(TRIAL_RUNS, "torch._dynamo.convert_frame:ConvertFrame._clone_with_backend")
STATIC_AT_FIRST = Setting(TRIAL_RUNS, "torch._dynamo.config:assume_static_by_default")
DYNAMIC_LATER = Setting(TRIAL_RUNS, "torch._dynamo.config:automatic_dynamic_shapes")
COMPILE_FRAME = Function(TRIAL_RUNS, "torch._dynamo.convert_frame:ConvertFrameAssert.__call__", "self, frame, *")
RECOMPILE_LIMIT = Setting(TRIAL_RUNS, "torch._dynamo.config:recompile_limit")
SHARE_SIZES = [
    Setting(TRIAL_RUNS, f"torch._dynamo.config:automatic_dynamic_{reach}_pgo") for reach in ("local", "remote")
]
SIZES_SEEN = Variable(TRIAL_RUNS, "torch._dynamo.pgo:_CODE_STATE")
SIZES_OF_A_FUNCTION = Patch(TRIAL_RUNS, "torch._dynamo.pgo:CodeState")
FIXED_FLOATS = Variable(TRIAL_RUNS, "torch._dynamo.symbolic_convert:TensorifyState.force_specializations")
COMPILE_COUNTS = Variable(TRIAL_RUNS, "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER")
SET_STRATEGY = Patch(TRIAL_RUNS, "torch._dynamo.eval_frame:set_code_exec_strategy")
STRATEGY = Patch(TRIAL_RUNS, "torch._dynamo.types:FrameExecStrategy")
USUAL_ACTION = Patch(TRIAL_RUNS, "torch._dynamo.types:FrameAction.DEFAULT")
FAILING_GUARD = Patch(TRIAL_RUNS, "torch._dynamo.guards:DeletedGuardManagerWrapper", "reason")

# `fuller_tracing.py`, with the modules that it imports
FULLER_TRACING = Feature("`gk_backend.compile` traces as `torch.compile` does")
MAKE_CONTEXT = Function(FULLER_TRACING, "torch._dynamo.eval_frame:_optimize_catch_errors", "*")
COMPILE_OWN_FRAME = Function(
    FULLER_TRACING, "torch._dynamo.convert_frame:ConvertFrameAssert.__call__", "self, frame, *"
)
OWN_RECOMPILE_LIMIT = Setting(FULLER_TRACING, "torch._dynamo.config:recompile_limit")
CAPTURE_SIZES = [
    Setting(FULLER_TRACING, f"torch._dynamo.config:capture_{what}")
    for what in ("scalar_outputs", "dynamic_output_shape_ops")
]
TRACE_GRADIENTS = Setting(FULLER_TRACING, "torch._dynamo.config:trace_autograd_ops")
TRACE_METHOD = Function(
    FULLER_TRACING, "torch._dynamo.variables.tensor:TensorVariable.call_method", "self, tx, name, *"
)
CHECKPOINT = Function(FULLER_TRACING, "torch._dynamo.symbolic_convert:InstructionTranslatorBase.speculate", "self")
RECORD_SIZES = Function(FULLER_TRACING, "torch._dynamo.variables.builder:record_automatic_dynamic", "tx, name, e")
CHANGING_SIZE = Patch(FULLER_TRACING, "torch._dynamo.pgo:auto_dynamic")
EVALUATE_SIZE = Function(FULLER_TRACING, "torch.fx.experimental.sym_node:SymNode.evaluate", "self*")
TRACE_VALUE = Function(FULLER_TRACING, "torch._dynamo.variables.builder:get_fake_value", "node, tx, *")
DATA_OF = Patch(FULLER_TRACING, "torch._C._autograd:_get_data_attr")
NESTED_BREAKS = Setting(FULLER_TRACING, "torch._dynamo.config:nested_graph_breaks")
TRACE_CALL = Function(
    FULLER_TRACING, "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", "self, fn, args, kwargs"
)
MAY_BREAK_IN_A_CALL = Function(
    FULLER_TRACING, "torch._dynamo.symbolic_convert:InliningInstructionTranslator.should_compile_partial_graph", "self"
)
IS_IN_A_LOOP = Function(
    FULLER_TRACING, "torch._dynamo.symbolic_convert:InstructionTranslatorBase.maybe_has_backedge", "self"
)
COMPILE_SO_FAR = Function(FULLER_TRACING, "torch._dynamo.output_graph:OutputGraph.compile_subgraph", "self, tx, *")
ENUMERATE = Patch(FULLER_TRACING, "torch._dynamo.polyfills.builtins:enumerate.__torch_dynamo_polyfill__")

# Triton's. Asking one of these features imports Triton.

# `triton_compiler.py`. Triton's own setting for another cache manager would hold for the whole process.
KERNEL_CACHE = Feature("Triton kernels are kept in Triton's own cache folder, and not in graphkernel's")
FIND_CACHE_MANAGER = Function(KERNEL_CACHE, "triton.compiler.compiler:get_cache_manager", "key")
CACHE_MANAGER_METHODS = [
    Patch(KERNEL_CACHE, f"triton.runtime.cache:CacheManager.{name}", f"self, {parameters}")
    for name, parameters in (
        ("get_file", "filename"),
        ("put", "data, filename, binary"),
        ("get_group", "filename"),
        ("put_group", "filename, group"),
    )
]

# `triton_interpreter.py` and `triton_language.py` change nothing, but cannot be imported without these.
INTERPRETER = Feature("Triton kernels cannot be interpreted on CPU tensors")
_INTERPRETER = "triton.runtime.interpreter"
INTERPRETER_PARTS = [
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder", ""),
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder.cast_impl", "self, src, dst_type"),
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder.binary_op", "self, lhs, rhs, op"),
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder.create_masked_load", "self, ptrs, mask, *"),
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder.create_masked_store", "self, ptrs, value, mask, *"),
    Patch(INTERPRETER, f"{_INTERPRETER}:InterpreterBuilder.create_atomic_rmw", "self, rmwOp, ptr, val, mask, *"),
    Patch(INTERPRETER, f"{_INTERPRETER}:TensorHandle", "data, dtype*"),
    Patch(INTERPRETER, f"{_INTERPRETER}:_get_np_dtype", "tt_dtype"),
    Patch(INTERPRETER, "triton.language.semantic:TritonSemantic.tensor", "handle, type"),
    Patch(INTERPRETER, "triton.language.core:is_builtin", "fn"),
]
