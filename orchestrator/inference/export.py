"""Write a model as a folder that needs nothing of its run."""

import dataclasses
import shutil
from pathlib import Path

import tensorflow as tf

from orchestrator.checkpoints.file import write_checkpoint
from orchestrator.errors import UserError, writing_to
from orchestrator.files import whole_folder
from orchestrator.inference.graph import Graph
from orchestrator.inference.mlflow_model import write_description
from orchestrator.inference.model_files import DATA, WEIGHTS, ModelFiles, write_parts

_PACKAGE = Path(__file__).parents[1]
_README = """\
# {name}

The weights of step {step} of run {run_id}.

With raw input (`pip install -r requirements.txt` is all that the first two need):

    mlflow models serve --env-manager local -m FOLDER
    mlflow.pyfunc.load_model("FOLDER").predict(rows)
    orchestrator.load("FOLDER").predict(rows)

With TensorFlow alone, on arrays that are encoded as {data}/preprocessor describes:

    tf.saved_model.load("FOLDER").signatures["serving_default"](**arrays)

{arrays}
"""


def write_export(files: ModelFiles, graph: Graph, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(Path.cwd())):
        raise UserError(f"{folder} exists already.\nName a new folder, or remove that one.")
    module = tf.Module()
    module.stored = graph.predict
    specs = {
        name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in graph.predict.specs()[0].items()
    }
    module.serve = tf.function(
        lambda batch: graph.predict(batch, graph.options), input_signature=[specs], autograph=False
    )
    arrays = "\n".join(f"- `{name}`: {spec.dtype.name} {spec.shape}" for name, spec in specs.items())
    readme = _README.format(
        name=files.name, step=files.checkpoint.step, run_id=files.run_id, data=DATA, arrays=arrays
    )
    with writing_to(folder, "Name another folder."), whole_folder(folder.resolve()) as unfinished:
        tf.saved_model.save(module, str(unfinished), signatures=module.serve)
        write_parts(unfinished, files.parts, files.run_id, shutil.copyfile)
        write_checkpoint(unfinished / DATA / WEIGHTS, dataclasses.replace(files.checkpoint, progress={}))
        package_copy = unfinished / "code" / _PACKAGE.name
        shutil.copytree(_PACKAGE, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
        write_description(unfinished, files.run_id, code="code")
        (unfinished / "README.md").write_text(readme, "utf-8")
