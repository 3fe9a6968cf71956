"""Machines with cards. The fixtures mark the tests that use them, so a test needs no marker of its own."""

import platform
import sys

import pytest

from orchestrator.runtime.devices.discovery import visible_gpus
from tests.gpu.machines import RealMachine, StandinMachine

ON_STANDIN = pytest.param("standin", marks=pytest.mark.slow)
ON_REAL_CARDS = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture(scope="session", params=[ON_STANDIN, ON_REAL_CARDS])
def gpus(request, tmp_path_factory):
    """The stand-in under `make test-slow`, and this machine's cards under `make test-gpu`."""
    if request.param == "standin":
        machine = _standin_machine(tmp_path_factory)
    else:
        machine = RealMachine(tmp_path_factory, visible_gpus())
    yield machine
    machine.close()


@pytest.fixture(scope="session", params=[ON_STANDIN])
def standin(tmp_path_factory):
    """The stand-in alone, for a test of counts or of an imitated fault."""
    machine = _standin_machine(tmp_path_factory)
    yield machine
    machine.close()


def _standin_machine(folders):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("the stand-in GPU needs Linux on x86-64")
    return StandinMachine(folders)
