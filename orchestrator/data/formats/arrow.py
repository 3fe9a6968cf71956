"""Arrow IPC files, also known as Feather."""

from collections.abc import Iterator

import pyarrow as pa

from orchestrator.data.formats.data_file import DataFile, Part
from orchestrator.errors import UserError


def recognises(file: DataFile) -> bool:
    return file.start.startswith(b"ARROW1")


def read(file: DataFile) -> Iterator[Part]:
    try:
        yield file.part(pa.ipc.open_file(pa.memory_map(str(file.plain_path()))).read_all())
    except pa.ArrowException as error:
        raise UserError(f"{file.name} is a damaged Arrow file ({error}).\nCopy or write it again.") from None
