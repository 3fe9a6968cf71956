"""Every loss and metric of Keras, by the targets and predictions that it needs."""

from collections.abc import Callable

from orchestrator.config.targets import plain_name
from orchestrator.errors import UserError
from orchestrator.tasks.keras_objects import is_from_keras, keras_name

_MEMBERS = {
    # Any numbers. A "scale_free" loss has the same minimum in all units.
    "scale_free": "MeanSquaredError MeanAbsoluteError",
    "distance": "Huber LogCosh LogCoshError RootMeanSquaredError R2Score",
    "percentage": "MeanAbsolutePercentageError",
    "logarithmic": "MeanSquaredLogarithmicError",
    "poisson": "Poisson",
    "correlation": "PearsonCorrelation ConcordanceCorrelation",
    # Scores, of which only the sign, the order or the direction counts.
    "hinge": "Hinge SquaredHinge",
    "categorical_hinge": "CategoricalHinge",
    "cosine": "CosineSimilarity",
    # A probability for each column on its own.
    "binary": "BinaryCrossentropy BinaryFocalCrossentropy BinaryAccuracy BinaryIoU AUC Precision Recall "
    "TruePositives TrueNegatives FalsePositives FalseNegatives PrecisionAtRecall RecallAtPrecision "
    "SensitivityAtSpecificity SpecificityAtSensitivity",
    "overlap": "Dice Tversky",
    "f_score": "F1Score FBetaScore",
    # A distribution over the columns. The "sparse" ones take a class's index as the target.
    "categorical": "CategoricalCrossentropy KLDivergence CategoricalAccuracy TopKCategoricalAccuracy",
    "focal": "CategoricalFocalCrossentropy",
    "sparse": "SparseCategoricalCrossentropy CategoricalGeneralizedCrossEntropy SparseCategoricalAccuracy "
    "SparseTopKCategoricalAccuracy",
    "sparse_focal": "SparseCategoricalFocalCrossentropy",
    # The predicted class itself.
    "label": "Accuracy IoU MeanIoU",
    "one_hot_label": "OneHotIoU OneHotMeanIoU",
}
_UNUSABLE = {
    "CTC": "it compares sequences",
    "Circle": "it compares the embeddings of rows with each other",
    "Mean Sum": "it takes values and weights, not targets and predictions",
    "Loss Metric MeanMetricWrapper": "it is a base class",
    "get serialize deserialize": "it is no loss or metric",
}
FAMILIES = {plain_name(name): family for family, names in _MEMBERS.items() for name in names.split()}
REFUSALS = {plain_name(name): reason for names, reason in _UNUSABLE.items() for name in names.split()}


def family_of(function: Callable) -> str:
    """The family of a loss or metric of Keras, and "own" for any other.

    Raises:
        UserError: It suits neither classification nor regression.
    """
    if not is_from_keras(function):
        return "own"
    name = plain_name(keras_name(function))
    if name not in FAMILIES:
        reason = REFUSALS.get(name, "what it needs is not known")
        raise refusal(function, reason, "Call it from a function or a Task of your own.")
    return FAMILIES[name]


def refusal(
    function: Callable, reason: str, fix: str = "Choose another in task.loss or task.metrics."
) -> UserError:
    """The error for a loss or metric that does not suit this task, model or data."""
    return UserError(f"{keras_name(function)} cannot be used here: {reason}.\n{fix}")
