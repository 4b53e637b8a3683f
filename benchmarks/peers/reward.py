"""A reward for timing GRPO. It differs from reply to reply, and costs nothing."""

import zlib
from typing import Any


def score(reply: str, row: Any) -> float:
    return zlib.crc32(reply.encode()) / 2**32
