"""Every process of a kill campaign notes what it is doing, in a mapped file that outlives it.

Python imports this at its start, since the campaign puts this folder on PYTHONPATH. So it reaches cold
starts and Ray's workers, and the commands stay as a user types them.
"""

import functools
import mmap
import os

import wrapt

# Environment variables.
FOLDER = "KILL_PROBE_FOLDER"
PLANTED = "KILL_PROBE_PLANTED"
# The file's numbers.
STAGE, LEDGER_PHASE, IS_WRITING, STEPS = range(4)
BEFORE_LOOP, IN_LOOP, AFTER_LOOP = range(3)
PHASES = ("startup", "compile", "input", "compute", "evaluation", "saving", "other")


@functools.cache
def _numbers_of(pid):
    with open(os.path.join(os.environ[FOLDER], str(pid)), "w+b") as file:
        file.truncate(16)
        return memoryview(mmap.mmap(file.fileno(), 16)).cast("i")


def _numbers():
    return _numbers_of(os.getpid())


def _marking(place, during, after):
    def marked(method, _instance, arguments, named):
        _numbers()[place] = during
        try:
            return method(*arguments, **named)
        finally:
            _numbers()[place] = after

    return marked


def _switch_phase(method, _ledger, arguments, named):
    numbers = _numbers()
    numbers[LEDGER_PHASE] = PHASES.index(arguments[0])
    if arguments[0] == "compile" and numbers[STAGE] == AFTER_LOOP:  # the next fold, member or call of fit
        numbers[STAGE] = BEFORE_LOOP
    return method(*arguments, **named)


def _count_steps(method, _loop, arguments, named):
    progress = arguments[1]
    before = progress.step
    method(*arguments, **named)
    _numbers()[STEPS] += progress.step - before


def _forget_optimizer(method, state, arguments, _named):
    return method(arguments[0], ("model", "other"))


def _forget_logged_steps(*_):
    return set()


# Faults that the campaign must notice.
PLANTS = {
    "optimizer": ("orchestrator.engine.state", "TrainingState.restore", _forget_optimizer),
    "doubled": ("orchestrator.store.tracking.delivery", "Delivery._steps_of", _forget_logged_steps),
}
WRAPPED = [
    ("orchestrator.runtime.clock", "TimeLedger._switch_to", _switch_phase),
    ("orchestrator.engine.loop", "Loop.run", _marking(STAGE, IN_LOOP, AFTER_LOOP)),
    ("orchestrator.engine.loop", "Loop._advance", _count_steps),
    ("orchestrator.store.checkpoints.folder", "Checkpoints._write", _marking(IS_WRITING, 1, 0)),
]

if __name__ == "sitecustomize":  # and not where the campaign imports it for its names
    if planted := os.environ.get(PLANTED):
        WRAPPED.append(PLANTS[planted])
    for module, name, wrapper in WRAPPED:
        wrap = functools.partial(wrapt.wrap_function_wrapper, name=name, wrapper=wrapper)
        wrapt.register_post_import_hook(wrap, module)
