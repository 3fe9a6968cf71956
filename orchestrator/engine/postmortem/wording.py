"""From the clues to a finding: what went wrong and where, the evidence for the cause, and what to do."""

import math
from pathlib import Path

from orchestrator.analysis.divergence import KIND, Divergence
from orchestrator.analysis.source import surroundings
from orchestrator.engine.postmortem.course import Advice, NamedRow
from orchestrator.engine.postmortem.dataflow import Site
from orchestrator.engine.postmortem.growth import Rise
from orchestrator.engine.postmortem.inquiry import Clues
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


def finding_of(clues: Clues, own: Advice) -> Divergence:
    site = clues.site or Site()
    file, number = (shown_path(site.line, Path.cwd()), site.line.number) if site.line else (None, None)
    function = surroundings(site.line).function if site.line else None
    lines = [_headline(clues), *_evidence(clues)]
    if clues.cause != "learning_rate" and not clues.spike and (site.operation or site.line):
        place = f" in {file}:{number}" + f" ({function})" * (function != "<module>") if site.line else ""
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
    advice = (_ADVICE | {"learning_rate": own.lower_the_rate}).get(clues.cause)
    if clues.cause == "half_precision":
        return f"{_HALF}{own.precision}{'mixed_bfloat16' if clues.half_type == 'float16' else 'float32'}."
    if clues.cause == "gradient" and not site.is_undefined:
        return _OVERFLOWING_GRADIENT
    if clues.cause in ("loss", "layer") and clues.growth:
        return f"{advice}\nA lower learning rate may help too: {_told(clues.growth)}."
    return advice


def _headline(clues: Clues) -> str:
    fault, site = clues.fault, clues.site
    if clues.step is None:
        when = "at" if fault.first == fault.last else "by"
        return f"The {fault.what} stopped being finite {when} step {fault.last}."
    if site is None or clues.loss is None:
        return f"The first step that is not finite is {clues.step}."
    layer = f'layer "{site.layer}"' + (f' of "{site.within}"' if site.within else "")
    if site.is_in_gradient:
        where = layer if site.layer else "the loss function"
        return f"The gradient stopped being finite at step {clues.step}, first in {where}."
    where = "the output of " * site.is_layer_output + layer if site.layer else "the loss function"
    if site.is_before_model:
        where = f"the preparation of the inputs of {layer}"
    what = "loss became NaN" if math.isnan(clues.loss) else "loss became infinite"
    if math.isfinite(clues.loss):
        what = "gradient stopped being finite"
    return f"The {what} at step {clues.step}, first in {where}."


def _evidence(clues: Clues) -> list[str]:
    if clues.cause == "not_repeated":
        return [
            f"A replay from step {clues.start} did not repeat that, so the cause could not be told.",
            "A replay runs no hook or callback, and has other results if the step is not deterministic."
            + f" It also left out {count(clues.skipped, 'batch', 'batches')} that could not be read again."
            * bool(clues.skipped),
        ]
    if clues.cause == "rows":
        return _rows_to_blame(clues)
    if clues.cause == "learning_rate" and clues.growth:
        return [f"The learning rate is too high: {_told(clues.growth)}, and no row is to blame."]
    verdict = {
        "half_precision": f"The values do not fit {clues.half_type}: in float32 this step is finite.",
        "gradient": "The outputs and the loss are finite, and only the gradient is not.",
        "loss": "The loss function is the cause: the model's outputs are finite.",
        "layer": "The layer is the cause: its inputs are finite.",
    }.get(clues.cause, f"The cause could not be told{f': {clues.obstacle}' if clues.obstacle else ''}.")
    if clues.rows:
        return [verdict, f"It shows first in {_listed(clues.rows)}."]
    if clues.cause == "unknown" and clues.loss is not None and clues.site is None:
        return [
            verdict,
            "When that step is run by itself, its loss and gradient are finite. See the optimizer.",
        ]
    spread = {
        True: "Some rows are sound, but too many fail to blame them, or they fail only together.",
        False: "Other batches fail too.",
    }
    is_known = clues.spares_other_batches is not None and not clues.obstacle
    return [verdict, *([spread[bool(clues.spares_other_batches)]] if is_known else [])]


def _told(rise: Rise) -> str:
    return (
        f"the {rise.what} grew from {rise.before:.2g} at step {rise.first_step} "
        f"to {rise.after:.2g} at step {rise.last_step}"
    )


def _rows_to_blame(clues: Clues) -> list[str]:
    rows = clues.rows
    if not rows:
        return ["The batch already holds such a value when it reaches the model."]
    subject = "One row causes" if len(rows) == 1 else f"{len(rows)} rows cause"
    if not clues.has_all_culprits:
        subject = f"At least {subject[0].lower()}{subject[1:]}"
    lines = [f"{subject} it: {_listed(rows)}."]
    if clues.spike:
        step, norm, usual = clues.spike
        lines.append(
            f"At step {step} that raised the gradient's norm from about {usual:.2g} to {norm:.2g}, "
            "which threw the weights off."
        )
    return lines


def _listed(rows: list[NamedRow]) -> str:
    def told(row: NamedRow) -> str:
        values = (f"{name} = {value}" if value else f"{name} is empty" for name, value in row.values.items())
        return row.place + (f" ({', '.join(values)})" if row.values else "")

    more = [f"and {len(rows) - _SHOWN_ROWS} more"] * (len(rows) > _SHOWN_ROWS)
    return "; ".join([*map(told, rows[:_SHOWN_ROWS]), *more])
