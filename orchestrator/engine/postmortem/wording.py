"""From the clues to a finding: what went wrong and where, the evidence for the cause, and what to do."""

import math
from pathlib import Path

from orchestrator.analysis.divergence import KIND, Divergence
from orchestrator.analysis.source import surroundings
from orchestrator.engine.postmortem.dataflow import Site
from orchestrator.engine.postmortem.growth import Rise
from orchestrator.engine.postmortem.inquiry import Clues
from orchestrator.engine.postmortem.replay_source import Advice, NamedRow
from orchestrator.runtime.stacks import shown_path
from orchestrator.terminal import count

_SHOWN_ROWS = 5
_GUARD = "keep its operand in range, as with ops.maximum(x, 1e-7)"
_ADVICE = {
    "rows": "Mend or remove such rows, here and in the rest of the data, or make the model safe for them.",
    "loss": f"Make the loss safe for every output: compute it from logits, or {_GUARD}.",
    "layer": f"Make the layer safe for every input: bound what it is given, or {_GUARD}.",
    "gradient": "Add a small number under a root, as in sqrt(x + 1e-12). "
    "With where, make the unused branch safe too: its gradient still counts.",
}
_OVERFLOWING_GRADIENT = "Bound what that layer computes, normalise its inputs, or start from smaller weights."
_HALF = 'Give that layer dtype="float32", scale its inputs down, or train with '
_WIDER_PRECISION = {"float16": "mixed_bfloat16", "bfloat16": "float32"}
_VERDICTS = {
    "half_precision": "The values do not fit {half_type}: in float32 this step is finite.",
    "gradient": "The outputs and the loss are finite, and only the gradient is not.",
    "loss": "The loss function is the cause: the model's outputs are finite.",
    "layer": "The layer is the cause: its inputs are finite.",
}
_OTHER_BATCHES = {  # by whether any of them is sound
    True: "Some rows are sound, but too many fail to blame them, or they fail only together.",
    False: "Other batches fail too.",
}


def finding_of(clues: Clues, own: Advice) -> Divergence:
    site = clues.site or Site()
    file = number = function = None
    place = ""
    if site.line:
        file = shown_path(site.line, Path.cwd())
        number = site.line.number
        function = surroundings(site.line).function
        place = f" in {file}:{number}"
        if function != "<module>":
            place += f" ({function})"
    lines = [_headline(clues), *_evidence(clues)]
    if clues.cause != "learning_rate" and not clues.spike and (site.operation or site.line):
        lines.append(f"It comes from {site.operation or 'an operation'}{place}.")
    if clues.skipped and clues.step:
        gone = count(clues.skipped, "batch", "batches")
        lines.append(f"The replay left out {gone} after step {clues.start}, which could not be read again.")
    if advice := _advice(clues, site, own):
        lines.append(advice)
    return Divergence(
        KIND,
        "\n".join(lines),
        share=0.0,
        file=file,
        line=number,
        function=function,
        step=clues.step or clues.fault.last,
        cause=clues.cause,
        layer=site.layer,
        rows=[row.record for row in clues.rows],
        values=[row.values for row in clues.rows],
    )


def _advice(clues: Clues, site: Site, own: Advice) -> str | None:
    if clues.cause == "learning_rate":
        return own.lower_the_rate
    if clues.cause == "half_precision" and clues.half_type:
        return f"{_HALF}{own.precision}{_WIDER_PRECISION[clues.half_type]}."
    if clues.cause == "gradient" and not site.is_undefined:
        return _OVERFLOWING_GRADIENT
    advice = _ADVICE.get(clues.cause)
    if clues.cause in ("loss", "layer") and clues.growth:
        return f"{advice}\nA lower learning rate may help too: {_told(clues.growth)}."
    return advice


def _headline(clues: Clues) -> str:
    fault = clues.fault
    if clues.step is None and fault.first == fault.last:
        return f"The {fault.what} stopped being finite at step {fault.last}."
    if clues.step is None:
        return f"The {fault.what} stopped being finite by step {fault.last}."
    if clues.site is None or clues.loss is None:
        return f"The first step that is not finite is {clues.step}."
    if clues.site.is_in_gradient or math.isfinite(clues.loss):
        what = "gradient stopped being finite"
    elif math.isnan(clues.loss):
        what = "loss became NaN"
    else:
        what = "loss became infinite"
    return f"The {what} at step {clues.step}, first in {_where(clues.site)}."


def _where(site: Site) -> str:
    if not site.layer:
        return "the loss function"
    layer = f'layer "{site.layer}"'
    if site.within:
        layer += f' of "{site.within}"'
    if site.is_in_gradient:
        return layer
    if site.is_before_model:
        return f"the preparation of the inputs of {layer}"
    if site.is_layer_output:
        return f"the output of {layer}"
    return layer


def _evidence(clues: Clues) -> list[str]:
    if clues.cause == "not_repeated":
        why = "A replay runs no hook or callback, and has other results if the step is not deterministic."
        if clues.skipped:
            why += (
                f" It also left out {count(clues.skipped, 'batch', 'batches')} that could not be read again."
            )
        return [f"A replay from step {clues.start} did not repeat that, so the cause could not be told.", why]
    if clues.cause == "rows":
        return _rows_to_blame(clues)
    if clues.cause == "learning_rate" and clues.growth:
        return [f"The learning rate is too high: {_told(clues.growth)}, and no row is to blame."]
    lines = [_verdict(clues)]
    if clues.rows:
        lines.append(f"It shows first in {_listed(clues.rows)}.")
    elif clues.cause == "unknown" and clues.loss is not None and clues.site is None:
        lines.append("When that step is run by itself, its loss and gradient are finite. See the optimizer.")
    elif clues.spares_other_batches is not None and not clues.obstacle:
        lines.append(_OTHER_BATCHES[clues.spares_other_batches])
    return lines


def _verdict(clues: Clues) -> str:
    if clues.cause in _VERDICTS:
        return _VERDICTS[clues.cause].format(half_type=clues.half_type)
    if clues.obstacle:
        return f"The cause could not be told: {clues.obstacle}."
    return "The cause could not be told."


def _told(rise: Rise) -> str:
    return (
        f"the {rise.what} grew from {rise.before:.2g} at step {rise.first_step} "
        f"to {rise.after:.2g} at step {rise.last_step}"
    )


def _rows_to_blame(clues: Clues) -> list[str]:
    rows = clues.rows
    if not rows:
        return ["The batch already holds such a value when it reaches the model."]
    subject = f"{len(rows)} rows cause"
    if len(rows) == 1:
        subject = "one row causes"
    if not clues.has_all_culprits:
        subject = f"at least {subject}"
    lines = [f"{subject.capitalize()} it: {_listed(rows)}."]
    if clues.spike:
        step, norm, usual = clues.spike
        lines.append(
            f"At step {step} that raised the gradient's norm from about {usual:.2g} to {norm:.2g}, "
            "which threw the weights off."
        )
    return lines


def _listed(rows: list[NamedRow]) -> str:
    texts = [_described(row) for row in rows[:_SHOWN_ROWS]]
    if len(rows) > _SHOWN_ROWS:
        texts.append(f"and {len(rows) - _SHOWN_ROWS} more")
    return "; ".join(texts)


def _described(row: NamedRow) -> str:
    if not row.values:
        return row.place
    values = (f"{name} = {value}" if value else f"{name} is empty" for name, value in row.values.items())
    return f"{row.place} ({', '.join(values)})"
