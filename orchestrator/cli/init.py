"""`init DIR`"""

import os
import shlex
from pathlib import Path

from orchestrator.cli.arguments import Parser
from orchestrator.errors import UserError, writing_to

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    "mine.py": "mine.py",
    "conf/experiment/mine.yaml": "conf/experiment/mine.yaml",
    "README.md": "README.md",
    ".gitignore": "gitignore",  # under its own name it would apply to this package
}


def run(arguments: list[str]) -> None:
    description = "Write a small working project: a model, an augmentation, a hook and an experiment."
    parser = Parser("init", description, has_store=False)
    parser.add_argument(
        "folder", metavar="DIR", help="a new folder, or an existing one; no file in it is replaced"
    )
    folder = Path(parser.read(arguments).folder).expanduser()
    present = [name for name in _FILES if os.path.lexists(folder / name)]
    if taken := [name for name in present if "mine" in name]:
        raise UserError(f"{folder / taken[0]} exists already.\nName another folder, or move that file.")
    written = [name for name in _FILES if name not in present]
    with writing_to(folder, "Name another folder."):
        for name in written:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                file.write((_TEMPLATE / _FILES[name]).read_bytes())
    kept = f", and kept your {' and '.join(present)}" if present else ""
    print(f"Wrote {', '.join(written)} in {folder}{kept}. Train it:")
    print(f"  cd {shlex.quote(str(folder))}\n  python -m orchestrator +experiment=mine")
