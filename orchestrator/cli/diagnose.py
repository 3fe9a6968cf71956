"""`diagnose`: say where the time went in a run or in any TensorFlow script, and why a run diverged."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from orchestrator.analysis.divergence import DIVERGENCE_FILE, read_divergence
from orchestrator.analysis.findings import FILE_NAME, Diagnosis, read_diagnosis
from orchestrator.cli.arguments import Parser, print_json
from orchestrator.errors import RunFailed, Stopped, UserError
from orchestrator.runtime.signals.stop import Stop
from orchestrator.terminal import duration
from orchestrator.workloads.features import FOLDS, Feature, refusal

SHORTEST_TO_JUDGE_S = 2.0


def run(arguments: list[str]) -> None:
    parser = Parser(
        "diagnose",
        "Say why a run is slow or has diverged, or run a script and say what makes it slow.",
    )
    parser.usage = "%(prog)s [--json] RUN | [--json] SCRIPT.py [the script's arguments]"
    parser.add_argument(
        "subject", metavar="RUN|SCRIPT.py", help="a run, or a script and the arguments to pass on to it"
    )
    parser.add_json()
    ours = next((index + 1 for index, text in enumerate(arguments) if text.endswith(".py")), len(arguments))
    options = parser.read(arguments[:ours])
    if options.subject.endswith(".py"):
        _diagnose_script(Path(options.subject).expanduser(), arguments[ours:], options.json)
    else:
        _diagnose_run(options.subject, options.tracking_uri, options.json)


def _diagnose_run(reference: str, tracking_uri: str | None, as_json: bool) -> None:
    from orchestrator.inference.fold_runs import has_folds
    from orchestrator.store.tracking.artifacts import fetch
    from orchestrator.store.tracking.connection import open_store
    from orchestrator.store.tracking.lookup import find_trained_run
    from orchestrator.workloads.registry import workload_of

    store = open_store(tracking_uri, create=False)
    found = find_trained_run(store, reference)
    if has_folds(found):
        raise refusal(FOLDS, Feature.DIAGNOSE, found.name)
    workload_of(found).support.require(Feature.DIAGNOSE, found.name)
    diagnosis = Diagnosis([], {})
    with suppress(FileNotFoundError):
        diagnosis = read_diagnosis(fetch(store, found, FILE_NAME))
    with suppress(FileNotFoundError):
        diagnosis.findings.insert(0, read_divergence(fetch(store, found, DIVERGENCE_FILE)))
    if not (diagnosis.seconds or diagnosis.findings):
        raise UserError(
            f"Run {found.name} has no diagnosis yet.\nA run writes its first after ten seconds of training."
        )
    if as_json:
        print_json({"id": found.id, "name": found.name, **asdict(diagnosis)})
    else:
        _print_report(diagnosis, found.name)


def _diagnose_script(script: Path, arguments: list[str], as_json: bool) -> None:
    from orchestrator.analysis.script import diagnose_script

    if not script.is_file():
        raise UserError(f"There is no script at {script}.\nGive the path of a Python file, or a run's name.")
    with _output_for_us_alone() if as_json else nullcontext(sys.stdout) as output:
        with Stop():
            outcome = diagnose_script(script, [str(script), *arguments])
        with redirect_stdout(_still_usable(output)):
            if as_json:
                print_json(asdict(outcome.diagnosis))
            else:
                print()
                _print_report(outcome.diagnosis, script.name)
    if outcome.stopped_by:
        raise Stopped("Stopped. The report covers the time until then.", outcome.stopped_by)
    if outcome.exit_status:
        raise RunFailed(
            f"{script} ended with status {outcome.exit_status}. The report covers the time until then."
        )


@contextmanager
def _output_for_us_alone() -> Iterator[TextIO]:
    """Send standard output to standard error, from C code and child processes too, and yield the real one.

    It is never put back, because the script's exit handlers and daemon threads may still print.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        yield output


def _still_usable(output: TextIO) -> TextIO:
    """Return the stream, or the one that a script has put in its place to change the encoding."""
    sys.stdout.flush()
    try:
        output.flush()
    except ValueError:
        return sys.stdout
    return output


def _print_report(diagnosis: Diagnosis, subject: str) -> None:
    seconds = diagnosis.seconds
    total = sum(seconds.values())
    print(f"Where {duration(total)} went in {subject}:" if seconds else f"In {subject}:")
    for phase, spent in seconds.items():
        share = spent / (total or 1)
        print(f"  {phase:<11}{duration(spent):>8}{share:>6.0%}  {'█' * round(40 * share)}".rstrip())
    for finding in diagnosis.findings:
        print(f"\n{finding.message}")
    if not diagnosis.findings:
        if total - seconds["startup"] - seconds["compile"] < SHORTEST_TO_JUDGE_S:
            print("\nNo findings, but training was too short to tell much.")
        else:
            print("\nNo findings.")
