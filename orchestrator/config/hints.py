"""The key that a user probably meant."""

from collections.abc import Collection

from orchestrator.errors import did_you_mean

# What other libraries, and habit, call our keys.
_OTHER_NAMES = {
    "optimizer.learning_rate": ("lr", "learning_rate", "base_lr", "init_lr"),
    "optimizer.weight_decay": ("wd", "weight_decay"),
    "optimizer.beta_1 and optimizer.beta_2": ("betas",),
    "optimizer.epsilon": ("eps",),
    "optimizer.global_clipnorm": (
        "clip",
        "grad_clip",
        "clip_grad_norm",
        "max_grad_norm",
        "gradient_clip_val",
    ),
    "trainer.epochs": ("epoch", "max_epochs", "n_epochs", "num_epochs", "num_train_epochs"),
    "trainer.max_steps": ("steps", "num_steps", "iterations", "max_iter"),
    "trainer.batch_size": ("bs", "batch"),
    "trainer.accumulate": ("accumulate_grad_batches",),
    "trainer.patience": ("early_stopping",),
    "schedule.warmup_steps": ("warmup",),
    "schedule": ("scheduler", "lr_scheduler"),
    "data.validation_fraction": ("validation_split", "val_split"),
    "task.loss": ("loss", "criterion"),
    "task.metrics": ("metrics",),
    "task.class_weights": ("class_weight", "class_weights"),
    "seed": ("random_state", "random_seed"),
}


def key_hint(key: str, valid: Collection[str], elsewhere: Collection[str]) -> str:
    """Return a sentence that names what `key` may stand for.

    Args:
        key: The unknown key.
        valid: The keys that it may be a misspelling of.
        elsewhere: Other keys, which are named only if they end in the very same word.
    """
    leaf = key.rpartition(".")[2]
    meant = [name for name in dict.fromkeys([*valid, *elsewhere]) if name.rpartition(".")[2] == leaf]
    meant = meant or [name for name, others in _OTHER_NAMES.items() if leaf in others]
    if not meant:
        return did_you_mean(key, valid)
    # The class in use may lack an argument that others have.
    others = [name for name in meant if name != key and not _is_missing(name, key, valid)]
    if others:
        return f"Did you mean {' or '.join(others)}?"
    return did_you_mean("", valid)


def _is_missing(name: str, key: str, valid: Collection[str]) -> bool:
    section = key.partition(".")[0]
    first = name.split()[0]
    return first.startswith(f"{section}.") and first not in valid
