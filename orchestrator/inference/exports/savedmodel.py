"""TensorFlow's SavedModel: the run's own graph, with its weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.data.fields import Batch
from orchestrator.inference.exports.format import ExportFormat, Written
from orchestrator.inference.runtime import typed_inputs

if TYPE_CHECKING:
    from orchestrator.inference.reference import ReferenceModel

_USAGE = """\
With TensorFlow alone, on the arrays below:

    tf.saved_model.load("MODEL_FOLDER").signatures["serving_default"](**arrays)"""


def _write(reference: "ReferenceModel", path: Path) -> Written:
    import tensorflow as tf

    graph = reference.graph
    module = tf.Module()
    module.stored = graph.predict
    module.serve = tf.function(
        lambda batch: graph.predict(batch, graph.options),
        input_signature=[graph.input_specs],
        autograph=False,
    )
    tf.saved_model.save(module, str(path.parent), signatures=module.serve)
    saved = tf.saved_model.load(str(path.parent))

    def run(batch: Batch) -> Batch:
        outputs = saved.signatures["serving_default"](**typed_inputs(batch, graph.input_types))
        return {name: values.numpy() for name, values in outputs.items()}

    return Written(run, _USAGE)


SAVEDMODEL = ExportFormat("savedmodel", "saved_model.pb", _write)
