"""What to know about a cluster before training on it."""

import json
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from support.runtime import UsageError, wait_until

Card = dict[str, Any]  # A rank's host, devices and versions: see describe() in layout.py.


def exchange_cards(store: dist.Store, card: Card, world_size: int) -> list[Card]:
    """Gather them through the store: a conflict would hang or crash the first collective."""
    store.set(f"layout/{card['rank']}", json.dumps(card))
    cards = [json.loads(store.get(f"layout/{rank}")) for rank in range(world_size)]
    store.add("layout/read", 1)
    # The store goes down with this node, so stay until the others have read it.
    if card["rank"] == 0:
        wait_until(lambda: store.add("layout/read", 0) == world_size, 10)
    return cards


def table(cards: list[Card]) -> str:
    rows = [["host", "rank", "local rank", "devices", "backend", "torch"]]
    for card in cards:
        cores = f" (cores {card['cores'][0]}-{card['cores'][-1]})" if card["cores"] else ""
        devices = " ".join(card["devices"]) + cores
        rows.append(
            [
                card["host"],
                str(card["rank"]),
                str(card["local_rank"]),
                devices,
                card["backend"],
                card["torch"],
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def refuse_conflicts(cards: list[Card]) -> None:
    owners: dict[str, int] = {}
    for card in cards:
        if card["torch"] != cards[0]["torch"]:
            raise UsageError(
                f"rank 0 has torch {cards[0]['torch']}, but rank {card['rank']} on {card['host']} "
                f"has {card['torch']}. Install the same version on every node."
            )
        for device, hardware in zip(card["devices"], card["hardware_ids"], strict=False):
            if owners.setdefault(hardware, card["rank"]) != card["rank"]:
                raise UsageError(
                    f"ranks {owners[hardware]} and {card['rank']} are on one device ({device} of "
                    f"{card['host']}). Start one launcher a node, or make different devices "
                    "visible to each."
                )


def all_reduce_is_right(device: torch.device) -> bool:
    world_size = dist.get_world_size()
    base = torch.arange(1, 1001)
    values = (base * (dist.get_rank() + 1)).to(device)
    dist.all_reduce(values)
    return values.cpu().equal(base * (world_size * (world_size + 1) // 2))


def all_reduce_seconds(size: int, repeats: int, device: torch.device) -> float:
    values = torch.zeros(size // 4, device=device)
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        dist.all_reduce(values)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])  # The first ones open connections.


def measure_all_reduce(megabytes: int, device: torch.device) -> dict[str, float]:
    return {
        "latency_us": 1e6 * all_reduce_seconds(4, 50, device),
        "bandwidth_mb_per_s": megabytes / all_reduce_seconds(megabytes * 10**6, 5, device),
    }
