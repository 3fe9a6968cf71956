"""Take a sweep's stored code to a node that does not share the driver's working folder."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.files import workspace, write_atomically
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.sweeps.job import run_trial
from orchestrator.jobs.sweeps.worker import DriverLink


def trial_with_its_code(request: JobSpec) -> Callable[[DriverLink], Any]:
    assert request.code
    files = {str(file.relative_to(request.code)): file.read_bytes() for file in request.code.rglob("*.py")}
    return functools.partial(_unpack_and_run, request, files)


def _unpack_and_run(request: JobSpec, files: Mapping[str, bytes], link: DriverLink) -> Any:
    code = workspace() / "shipped" / str(request.parent)
    for name, content in files.items():
        if not (code / name).exists():
            write_atomically(code / name, content)
    return run_trial(replace(request, code=code), link)
