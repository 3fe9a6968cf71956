"""Join a worker's TensorFlow to the others'."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil

from orchestrator.compat.psutil import own_tcp_connections
from orchestrator.errors import RunFailed
from orchestrator.runtime.cluster.connection import reserved_port
from orchestrator.runtime.devices.loading import hidden_messages

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with reserved_port() as port:
        return port


def join_workers(addresses: Sequence[tuple[str, int]], rank: int) -> None:
    """Start the server for collectives. Where all hosts are `LOOPBACK`, only this machine can reach it."""
    from orchestrator.compat.tensorflow_cluster import start_collectives

    with hidden_messages():
        start_collectives([f"{host}:{port}" for host, port in addresses], rank)
        if all(host == LOOPBACK for host, _ in addresses):
            keep_on_loopback(addresses[rank][1])


def keep_on_loopback(port: int) -> None:
    """Tie this process's listener to the loopback interface. TensorFlow opens it on all, with no setting.

    Raises:
        RunFailed: The system does not allow that, or another machine has connected in the meantime.
    """
    for connection in own_tcp_connections():
        if connection.laddr.port == port and connection.status == psutil.CONN_LISTEN:
            with socket.socket(fileno=os.dup(connection.fd)) as listener:
                try:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                except PermissionError:
                    raise RunFailed(
                        "The workers cannot be kept on loopback, which takes Linux 5.7 or later.\n"
                        "Use one worker, or start a Ray cluster on a trusted network and pass ray.address."
                    ) from None
    for peer in psutil.net_connections("tcp"):
        if peer.laddr and peer.laddr.port == port and peer.raddr and not _is_loopback(peer.raddr.ip):
            raise RunFailed(f"{peer.raddr.ip} connected to a worker as it started, so the run stops.")


def _is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
