"""The private names of Keras, TensorFlow and Python that each feature needs, and what happens without them.

Code asks its feature before it imports or uses such a name: `is_usable()` where there is another way, and
`require()` where there is none. `tests/compat/` fails for a name that is used and not listed here.
"""

from orchestrator.compat.private_names import PrivateNames

_ADAPTERS = "keras.src.trainers.data_adapters"
_CONTEXT = "tensorflow.python.eager.context"
_FUNCTION = "tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction"
_VALUE_CONTAINER = "tensorflow.python.distribute.distribute_utils:value_container"


def _of(owner: str, attributes: str) -> tuple[str, ...]:
    """Return the full names of the attributes of a module or a class. Spaces separate them."""
    separator = ":"
    if separator in owner:
        separator = "."
    return tuple(owner + separator + attribute for attribute in attributes.split())


# Public names give the same result as these.

LAYER_LISTS = PrivateNames(
    "a model's layers and weights are found through its public attributes",
    _of("keras:Layer", "_flatten_layers _trainable_variables _non_trainable_variables"),
)
RATE_VARIABLE = PrivateNames(
    "the learning rate is read through its public property",
    ("keras.optimizers:Optimizer._learning_rate",),
)
MIRRORED_VARIABLES = PrivateNames("each variable is taken to be on one device", (_VALUE_CONTAINER,))
RUNTIME_STATE = PrivateNames(
    "its thread settings are used to tell whether it has started",
    (f"{_CONTEXT}:context", f"{_CONTEXT}:Context._initialized"),
)
SHARED_LOOPS = PrivateNames("each trial compiles its own loop", (f"{_FUNCTION}._call_flat",))
AUTOGRAPH_LINES = PrivateNames(
    "a diagnosis cannot name the lines that AutoGraph has rewritten",
    (
        "tensorflow.python.autograph.impl.api:_TRANSPILER._cache",
        "tensorflow.python.autograph.pyct.cache:CodeObjectCache._cache",
    ),
)
DETERMINISM_SWITCH = PrivateNames(
    "device.deterministic stays on for the rest of this process",
    _of("tensorflow.python.framework.config", "is_op_determinism_enabled disable_op_determinism"),
)
GRAPPLER_OPTIONS = PrivateNames(
    "Grappler's options are read through their public getter, which fixes the visible GPUs",
    _of(_CONTEXT, "context Context._optimizer_experimental_options"),
)
KEYS_ON_DEVICE = PrivateNames(
    "each dropout on a GPU copies its seed to the host",
    ("tensorflow.python.ops.random_ops_util:_get_key_counter",),
)
NESTED_XLA_TRACES = PrivateNames(
    "a tf.function inside a step is not traced again for XLA, which may then refuse it",
    _of(
        "tensorflow.python.ops.control_flow_ops",
        "get_enclosing_xla_context XLAControlFlowContext.RequiresUniqueFunctionRetracing",
    ),
)

# Without these, less is known of a run's GPUs, or less is under control.

DETERMINISM_STATE = PrivateNames(
    "a run on a GPU is not taken to be deterministic",
    ("tensorflow.python.framework.config:is_op_determinism_enabled",),
)
DEVICE_LISTING = PrivateNames(
    "a script's GPUs are told by its CUDA_VISIBLE_DEVICES at the time when TensorFlow starts",
    _of(_CONTEXT, "context Context._initialize_physical_devices Context._physical_devices"),
)
RUNTIME_START = PrivateNames(
    "a script's GPUs are checked only when it calls fit, and device.gpus cannot cap their memory",
    _of(_CONTEXT, "context Context.ensure_initialized Context._initialized Context._virtual_device_map"),
)
CHILD_ENVIRONMENTS = PrivateNames(
    "a CUDA_VISIBLE_DEVICES that a script passes to a child process is not kept within the run's GPUs",
    ("subprocess:_fork_exec", "_posixsubprocess:fork_exec"),
)

# The other way may round differently.

INNER_VARIABLES = PrivateNames("variables are read through their public value", ("keras:Variable._value",))
ATTACHED_LOGITS = PrivateNames(
    "a model's logits are looked for in its graph", ("keras.activations:softmax._keras_logits",)
)
FUSED_ADAM = PrivateNames(
    "Adam takes Keras's own, slower update",
    _of("keras.optimizers", "Optimizer._get_variable_index Adam._momentums Adam._velocities"),
)
QUICK_RECURRENCE = PrivateNames(
    "GRU and LSTM layers take Keras's own, slower loop",
    (
        "keras.layers:RNN.inner_loop",
        *_of("keras.layers:GRUCell", "get_dropout_mask implementation"),
        *_of("keras.layers:LSTMCell", "get_dropout_mask implementation"),
    ),
)
MASKS_ON_A_GPU = PrivateNames(
    "masked GRU and LSTM layers do not use cuDNN",
    ("keras.layers:RNN.inner_loop",),
)
QUICK_CONVOLUTIONS = PrivateNames(
    "convolutions take TensorFlow's own, slower gradients",
    _of("tensorflow.python.ops.gen_nn_ops", "bias_add_grad conv2d_backprop_filter"),
)
GRADIENT_OVERRIDES = PrivateNames(
    "sums and means on a GPU take TensorFlow's own, slower gradients",
    ("tensorflow.python.framework.ops:_gradient_registry",),
)
ORDERED_SUMS = PrivateNames(
    "sums are TensorFlow's own, and operations run one at a time",
    ("tensorflow.python.ops.gen_math_ops:add_n",),
)
KERNEL_LIBRARY = PrivateNames(
    "only TF_ENABLE_ONEDNN_OPTS tells which CPU kernels are in use",
    ("tensorflow.python.util._pywrap_util_port:IsMklEnabled",),
)

# Without these, some state cannot be saved.

RANDOM_OPERATIONS = PrivateNames(
    "tf.random is left as it is, and its state is in no checkpoint",
    (
        *_of(_CONTEXT, "context global_seed Context._seed"),
        *_of("tensorflow.python.framework.random_seed", "get_seed DEFAULT_GRAPH_SEED _truncate_seed"),
        *_of(
            "tensorflow.python.ops.gen_random_ops",
            "random_standard_normal truncated_normal random_uniform random_uniform_int random_shuffle "
            "multinomial random_gamma random_poisson_v2",
        ),
        "tensorflow.python.ops.resource_variable_ops:ResourceVariable",
    ),
)
GLOBAL_GENERATORS = PrivateNames(
    "a resume does not restore the generators behind eager tf.random and keras.random",
    (
        *_of(_CONTEXT, "context global_seed Context._rng"),
        *_of("keras.src.random.seed_generator", "global_seed_generator GLOBAL_SEED_GENERATOR"),
        "keras.src.backend.common.global_state:get_global_attribute",
    ),
)
PIPELINES = PrivateNames(
    "tf.data pipelines are left as they are, and may give other batches after a resume",
    (
        *_of("tensorflow:data.Dataset", "_inputs _functions"),
        "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper.function",
        *_of("tensorflow.python.ops.script_ops", "_py_funcs FuncRegistry._funcs EagerFunc._func"),
        # Stages are recognised by the names of their classes.
        "tensorflow.python.data.ops.shuffle_op:_ShuffleDataset",
        "tensorflow.python.data.ops.repeat_op:_RepeatDataset",
        "tensorflow.python.data.ops.prefetch_op:_PrefetchDataset",
        "tensorflow.python.data.ops.map_op:_ParallelMapDataset",
        "tensorflow.python.data.ops.from_tensor_slices_op:_TensorSliceDataset",
    ),
)
FIT_IN_ENGINE = PrivateNames(
    "fit runs in Keras's own loop",
    (
        *_of("keras:Model", "_get_metrics_result_or_logs _should_eval _initial_epoch _distribute_strategy"),
        "keras:Model._maybe_symbolic_build",
        *_of("keras.callbacks", "Callback._model CallbackList._on_train_batch_end"),
        *_of(_ADAPTERS, "get_data_adapter GeneratorDataAdapter TFDatasetAdapter"),
        *_of(_ADAPTERS, "ArrayDataAdapter._inputs PyDatasetAdapter.enqueuer"),
        *_of(f"{_ADAPTERS}.array_slicing", "convert_to_sliceable train_validation_split"),
        *_of(
            "keras.src.trainers.epoch_iterator:EpochIterator",
            "_get_iterator _enumerate_iterator _current_iterator catch_stop_iteration num_batches reset",
        ),
        "keras.src.utils.python_utils:pythonify_logs",
        *RANDOM_OPERATIONS.names,
        *GLOBAL_GENERATORS.names,
        *PIPELINES.names,
    ),
)
TENSORBOARD_IN_ENGINE = PrivateNames(
    "a fit with TensorBoard runs in Keras's own loop",
    _of(
        "keras.callbacks:TensorBoard",
        "_writers _summary_module _prev_summary_state _batch_trace_context _should_trace",
    ),
)

# These have no public way.

REPLICAS = PrivateNames(
    "one process cannot train on several devices",
    (
        "keras.optimizers:Optimizer._all_reduce_sum_gradients",
        "keras.src.losses.loss:scale_loss_for_distribution",
        _VALUE_CONTAINER,
    ),
)
ACCUMULATION_ON_REPLICAS = PrivateNames(
    "gradient_accumulation_steps and ema_overwrite_frequency cannot be used on several devices",
    _of(
        "keras.optimizers:Optimizer",
        "_backend_apply_gradients _accumulated_gradients _get_variable_index _iterations _clip_gradients "
        "_backend_increment_gradient_accumulators _apply_weight_decay _backend_update_step "
        "_backend_reset_gradient_accumulators _update_model_variables_moving_average _trainable_variables",
    ),
)
COMPILED_MODELS = PrivateNames(
    "the loss and the metrics that a model was compiled with cannot be checked",
    _of("keras:Model", "_compile_config _compile_metrics"),
)
DATASET_BATCHES = PrivateNames(
    "the batches of a tf.data source cannot be told from its rows",
    (
        "tensorflow:data.Dataset._inputs",
        "tensorflow.python.data.ops.batch_op:_BatchDataset._batch_size",
        "tensorflow.python.data.ops.unbatch_op:_UnbatchDataset",
    ),
)
STORED_FUNCTIONS = PrivateNames(
    "a stored graph with loops or branches cannot be loaded",
    _of(_CONTEXT, "context Context.has_function Context.add_function_def"),
)
DIVIDED_STEPS = PrivateNames(
    "device.workers and trainer.shards cannot be used",
    (
        "tensorflow.python.framework.auto_control_deps_utils:get_read_only_resource_input_indices_graph",
        "tensorflow.python.framework.ops:EagerTensor._handle_data",
    ),
)
WORKERS = PrivateNames(
    "device.workers cannot be used",
    (
        f"{_CONTEXT}:ensure_initialized",
        *_of(f"{_CONTEXT}:Context", "config enable_collective_ops abort_collective_ops call_function"),
        f"{_FUNCTION}._inference_function",
        "tensorflow.python.eager.polymorphic_function.atomic_function:InterpolateRuntimeError",
        "tensorflow.python.framework.errors_impl:exception_type_from_error_code",
        *STORED_FUNCTIONS.names,
        *DIVIDED_STEPS.names,
    ),
)
PRETRAINED_ENCODERS = PrivateNames(
    "keras-hub cannot be imported",
    _of("keras.src.backend.common.masking", "get_keras_mask set_keras_mask"),
)

_DECIDE_BITS = {
    "inner variables": INNER_VARIABLES,
    "attached logits": ATTACHED_LOGITS,
    "fused Adam": FUSED_ADAM,
    "quick recurrence": QUICK_RECURRENCE,
    "cuDNN under masks": MASKS_ON_A_GPU,
    "quick convolutions": QUICK_CONVOLUTIONS,
    "quick reductions": GRADIENT_OVERRIDES,
    "ordered sums": ORDERED_SUMS,
    "known kernels": KERNEL_LIBRARY,
    "stateless tf.random": RANDOM_OPERATIONS,
    "saved generators": GLOBAL_GENERATORS,
}


def missing_arithmetic() -> list[str]:
    """Return a phrase for each missing feature that decides a run's bits, for the run to record."""
    return [f"no {label}" for label, feature in _DECIDE_BITS.items() if feature.obstacle()]
