"""Reduce a Python stack to what a diagnosis needs: the user's lines, and what libraries do between them."""

import os
import re
import site
import sysconfig
import traceback
from collections.abc import Container
from enum import StrEnum, auto
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_STYLE = re.compile(r"\x1b\[[0-9;]*m")  # Keras puts bold text in its messages, also for a log file


class Role(StrEnum):
    """What a library's frame is doing."""

    IMPORT = auto()
    BUILD = auto()  # making a model's variables
    TRACE = auto()
    COMPILED = auto()
    FETCH = auto()  # reading a result, which on a GPU waits for the step that makes it
    CALLBACK = auto()  # a graph calling back into Python
    GENERATOR = auto()
    INPUT = auto()
    WAIT = auto()
    FIT = auto()
    EVALUATE = auto()
    SAVE = auto()
    STEP = auto()  # a layer, a loss, a gradient or an update
    ELEMENT = auto()  # indexing a tensor, or making one from Python values
    FRAMEWORK = auto()  # anything else in TensorFlow or Keras
    LIBRARY = auto()


class Line(NamedTuple):
    file: str
    number: int


# Innermost first. Neighbouring frames with one role are one item.
Stack = tuple[Role | Line, ...]

# AutoGraph rewrites a traced function into such a file. `source.as_written` leads back from it.
GENERATED = "__autograph_generated_file"
_TRAINER = r"keras/.*/(trainer|training)\.py"
# Patterns for the end of a file's path and for a function's name. The first match wins.
_RULES = (
    (Role.IMPORT, r"<frozen importlib\..*", ".*"),
    (Role.TRACE, r"tensorflow/.*/func_graph\.py", "func_graph_from_py_func"),
    (Role.TRACE, r"tensorflow/.*/tracing_compilation\.py", "_create_concrete_function"),
    (Role.BUILD, r"keras/.*", "build_wrapper|_symbolic_build|compute_output_spec"),
    (Role.COMPILED, r"tensorflow/python/(eager/polymorphic_function/.*|client/session\.py)", ".*"),
    (Role.FETCH, r"tensorflow/python/framework/ops\.py", "_?numpy|__array__"),
    (Role.CALLBACK, r"tensorflow/.*/script_ops\.py", "__call__"),
    (Role.GENERATOR, r"tensorflow/.*/from_generator_op\.py", ".*"),
    (Role.INPUT, r"tensorflow/python/(data/.*|distribute/input_lib\.py)|keras/.*/data_adapter.*", ".*"),
    (Role.WAIT, r"/threading\.py", "wait|join|_wait_for_tstate_lock"),
    (Role.WAIT, r"/(selectors|multiprocessing/connection)\.py", "select|_recv"),
    (Role.WAIT, r"/concurrent/futures/thread\.py", "_worker"),
    (Role.FIT, _TRAINER, "fit|train_on_batch"),
    (Role.FIT, r"orchestrator/workloads/script/fit/\w+\.py", "fit"),
    (Role.EVALUATE, _TRAINER, "evaluate|predict|(test|predict)_on_batch"),
    (Role.SAVE, r"keras/.*|tensorflow/python/(checkpoint|saved_model)/.*", "_?save(_model|_weights)?|export"),
    (Role.SAVE, r"tensorflow/python/checkpoint/checkpoint\.py", "write"),
    (Role.STEP, r"keras/.*/(layer|base_layer|loss|metric)\.py", "__call__"),
    (Role.STEP, r"keras/.*/(optimizers|metrics)/.*", "apply|apply_gradients|update_state|result"),
    (Role.STEP, r"tensorflow/python/eager/backprop\.py", "gradient"),
    (Role.STEP, _TRAINER, "train_step"),
    (Role.ELEMENT, r"tensorflow/.*", "_slice_helper(_var)?|_SliceHelperVar|constant|__bool__"),
    (Role.FRAMEWORK, r"/(tensorflow|keras|tf_keras)/.*", ".*"),
)


@cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["scripts"], *site.getsitepackages(), site.getusersitepackages()]
    folders.append(str(Path(__file__).parents[1]))
    return tuple(os.path.join(form, "") for folder in folders for form in (folder, os.path.realpath(folder)))


def is_users_file(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith("<ipython-input")
    markers = ("site-packages", "dist-packages", GENERATED)
    # Compiled extensions such as Cython's put frames with made-up relative paths on the stack.
    is_library = file.startswith(_library_folders()) or file.endswith((".pyx", ".pxi"))
    return not is_library and not any(marker in file for marker in markers)


def shown_path(line: Line, folder: Path) -> str:
    """Return the line's file, relative to `folder` if it lies there."""
    path = Path(line.file)
    if not path.is_relative_to(folder):
        return line.file
    return path.relative_to(folder).as_posix()


@cache
def _rules_for(file: str) -> list[tuple[Role, str]]:
    path = file.replace("\\", "/")
    return [(role, names) for role, files, names in _RULES if re.search(f"(?:{files})$", path)]


@cache
def _role_of(file: str, function: str) -> Role | None:
    if is_users_file(file) or GENERATED in file:
        return None
    return next((role for role, names in _rules_for(file) if re.fullmatch(names, function)), Role.LIBRARY)


def role_of(frame: FrameType) -> Role | None:
    """Return what a library's frame is doing, or None for the user's own code."""
    return _role_of(frame.f_code.co_filename, frame.f_code.co_name)


def line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)


def stack_of(frame: FrameType | None, outside: Container[FrameType] = ()) -> list[FrameType]:
    """Return the frames that are not among `outside`, the innermost first."""
    frames = []
    while frame is not None and frame not in outside:
        frames.append(frame)
        frame = frame.f_back
    return frames


def reduce_stack(
    frame: FrameType | None, outside: Container[FrameType] = ()
) -> tuple[Stack, FrameType | None]:
    """Return the stack below the frames `outside`, and the frame of the outermost trace in progress."""
    items: list[Role | Line] = []
    trace = None
    for each in stack_of(frame, outside):
        role = role_of(each)
        item = role or line_of(each)
        if not items or items[-1] != item:
            items.append(item)
        if role is Role.TRACE:
            trace = each
        elif role is Role.INPUT and trace is not None:
            # Making a dataset traces its functions, at each epoch of `fit` too. That is not a step's trace.
            items = [role]
            trace = None
    return tuple(items), trace


def lines_of(stack: Stack) -> list[Line]:
    return [item for item in stack if isinstance(item, Line)]


def innermost_line(stack: Stack) -> Line | None:
    return next(iter(lines_of(stack)), None)


def frames_outside(stack: Stack, role: Role) -> Stack:
    """Return the callers of the outermost frame with this role, or the whole stack if none has it."""
    if role not in stack:
        return stack
    return stack[len(stack) - stack[::-1].index(role) :]


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback from the user's first frame on. An error that has none keeps all its frames."""
    frames = error.__traceback__
    while frames and not is_users_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    is_users_syntax_error = isinstance(error, SyntaxError) and is_users_file(error.filename or "<>")
    if not frames and not is_users_syntax_error:
        frames = error.__traceback__
    lines = traceback.format_exception(type(error), error, frames)
    return _STYLE.sub("", "".join(lines)).strip()
