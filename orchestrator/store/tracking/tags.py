"""The names of the tags on a run. Users' scripts and stored runs depend on them."""

# What a run is
FORMAT = "orchestrator.format"
SETTINGS_HASH = "orchestrator.settings_hash"
LENGTH = "orchestrator.length"
CODE_HASH = "orchestrator.code_hash"
DATA_FINGERPRINT = "data_fingerprint"
PRESET_HASH = "preset_sha256"  # of all the files of a pretrained encoder
PRESET_REVISION = "preset_revision"
PRESET_FILES = "preset_files"  # JSON: each file's SHA-256
VALIDATION_FINGERPRINT = "validation_fingerprint"
OVERRIDES = "orchestrator.overrides"  # a JSON list: the arguments that started it
FORKED_FROM = "forked_from"
FORKED_AT = "forked_at_step"
INITIALISED_FROM = "initialised_from"
RERUN_OF = "rerun_of"
SCALING = "orchestrator.scaling"  # JSON: how the inputs and targets of its weights are scaled
READING = "orchestrator.reading"  # JSON: digests of its files, of the code that read them and of its rows

# Sweeps and folds
SWEEP = "orchestrator.sweep"  # on a sweep's parent run: its identity
FOLDS = "orchestrator.folds"  # on the parent run of a cross-validation: how many it has
PARENT = "mlflow.parentRunId"
TRIAL = "orchestrator.trial"
DESCENDS_FROM = "descends_from"  # on a population's member: the id of the run whose checkpoint it took
DESCENDS_AT = "descends_at_step"
PRUNED = "pruned"
BEST_TRIAL = "best_trial"  # on a sweep's parent run: the id of the run that it ranks first
UNRANKED = "unranked"  # on a sweep's parent run: why its trials' scores do not compare

# Where and how it ran
GIT_COMMIT = "mlflow.source.git.commit"
GIT_DIRTY = "git_dirty"
VERSION_PREFIX = "version."
DEVICE = "device"
THREADS = "threads"
JIT = "jit"
MICRO_BATCHES = "micro_batches"
HOST = "host"
OWNER = "orchestrator.owner"  # the working folder that writes it
HEARTBEAT = "orchestrator.heartbeat"  # seconds since 1970; only on a server

# What happened
MAIN_METRIC = "main_metric"  # as logged, such as val/accuracy
DIRECTION = "direction"  # maximize or minimize
STEPS = "steps"
BEST_STEP = "best_step"
BEST_SCORE = "best_score"
RESUMED_AT = "resumed_at_steps"  # a JSON list
LEGS = "orchestrator.legs"  # JSON: where it was given another length or more time; see runs/legs.py
CHANGED_PREFIX = "changed."  # a setting's value since a resume; params cannot change
CODE_CHANGED = "code_changed_at_step"
NOT_BIT_EXACT = "not_bit_exact"
STOPPED_EARLY = "stopped_early"
DIVERGED = "diverged_at_step"
ERROR = "error"
WEIGHTS_SHA256 = "weights_sha256"
RERUN_OUTCOME = "rerun_outcome"

# Shown by the MLflow UI
NAME = "mlflow.runName"
DESCRIPTION = "mlflow.note.content"
USER = "mlflow.user"
SOURCE = "mlflow.source.name"

# These are read back, and must stay whole even if a password happens to be one of their words.
NEVER_SECRET = frozenset({MAIN_METRIC, DIRECTION, STOPPED_EARLY, BEST_SCORE, FOLDS})
