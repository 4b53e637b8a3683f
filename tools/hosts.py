"""Two hosts for tests and benchmarks: network namespaces joined by a cable.

They need root and iproute2.
"""

import contextlib
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


class NoNamespaces(Exception):
    pass


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)


@dataclass
class Host:
    name: str
    address: str
    directory: Path

    def unplug(self) -> None:
        ip("-n", self.name, "link", "set", "eth0", "down")

    def limit(self, rate: str) -> None:
        """What it sends, to a rate such as 100mbit."""
        bucket = ["tbf", "rate", rate, "burst", "32kb", "latency", "400ms"]
        ip("netns", "exec", self.name, "tc", "qdisc", "add", "dev", "eth0", "root", *bucket)


@contextlib.contextmanager
def namespace() -> Iterator[str]:
    name = f"examples-{uuid.uuid4().hex[:8]}"
    try:
        ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoNamespaces(f"network namespaces need root and iproute2: {error}") from error
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextlib.contextmanager
def two_hosts(directory: Path) -> Iterator[list[Host]]:
    with namespace() as first, namespace() as second:
        hosts = [
            Host(first, "192.0.2.1", directory / "host0"),
            Host(second, "192.0.2.2", directory / "host1"),
        ]
        ip(
            "-n",
            first,
            "link",
            "add",
            "eth0",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            second,
        )
        for host in hosts:
            host.directory.mkdir()
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "eth0", "up")
        yield hosts
