"""`chat RUN`"""

import contextlib
import sys
from collections.abc import Iterator

from orchestrator.cli.trained import add_task_options, load_model, model_parser, task_options
from orchestrator.errors import UserError
from orchestrator.terminal import note


def run(arguments: list[str]) -> None:
    parser = model_parser("chat", "Read a line, write the reply as a line.")
    add_task_options(parser)
    options = parser.read(arguments)
    chosen = task_options(options)
    model = load_model(options)
    if not model.can_chat:
        raise UserError(
            f"{model.name} does not answer text with text. Use predict, or train +experiment=chatbot."
        )
    model.check_options(chosen)
    for line in _typed_lines() if sys.stdin.isatty() and sys.stdout.isatty() else sys.stdin:
        # One line out for each line in, whatever the reply holds, so that a program can pair them.
        question = line.lstrip("\ufeff").strip()
        reply = model.reply(question, **chosen) if question else ""
        print(" ".join(reply.splitlines()), flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    note("Type a line. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()
