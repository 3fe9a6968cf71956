"""What differs between the releases of psutil that we allow."""

from typing import Any

import psutil


def own_tcp_connections() -> list[Any]:
    """Return this process's TCP sockets."""
    process: Any = psutil.Process()
    if psutil.version_info < (6,):
        return process.connections("tcp")
    return process.net_connections("tcp")
