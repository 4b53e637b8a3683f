"""batch_update_server.py with one change: the first trainer takes longer over every batch."""

import os
import time
from typing import Any
from unittest import mock

import batch_update_server as example

from support.image_job import load_batch

DELAY = 0.02


def load_slowly(*arguments: Any) -> Any:
    time.sleep(DELAY)
    return load_batch(*arguments)


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        mock.patch.object(example, "load_batch", load_slowly).start()
    example.main(example.arguments().parse())
