"""Two test hosts: network namespaces joined by a cable, each with its own address and directory."""

import contextlib
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)


@dataclass
class Host:
    name: str
    address: str
    directory: Path

    def unplug(self):
        ip("-n", self.name, "link", "set", "eth0", "down")


@contextlib.contextmanager
def namespace():
    name = f"examples-{uuid.uuid4().hex[:8]}"
    try:
        ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need root and iproute2: {error}")
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextlib.contextmanager
def two_hosts(directory):
    with namespace() as first, namespace() as second:
        hosts = [Host(first, "192.0.2.1", directory / "host0"), Host(second, "192.0.2.2", directory / "host1")]
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        for host in hosts:
            host.directory.mkdir()
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "eth0", "up")
        yield hosts
