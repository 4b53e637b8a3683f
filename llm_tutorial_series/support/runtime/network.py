"""Which network interface the workers listen on."""

import ipaddress
import os
import socket
from pathlib import Path

LOOPBACK_NAMES = ("lo", "lo0")


def stay_on_loopback() -> None:
    """Keep a one-machine job off the network.

    By default the backends listen on the host name's address.
    """
    for _, name in socket.if_nameindex():
        if name in LOOPBACK_NAMES:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, name)


def is_loopback(host: str) -> bool:
    address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]
    return ipaddress.ip_address(address).is_loopback


def binds_loopback() -> bool:
    """Whether gloo would listen where no other node can reach it."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interface in LOOPBACK_NAMES
    try:
        return is_loopback(socket.gethostname())
    except OSError:
        return True  # Gloo falls back to loopback when the name does not resolve.


def network_id() -> str:
    """Equal for processes that share a loopback interface.

    Host names can repeat across containers.
    """
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    except OSError:
        return socket.gethostname()
