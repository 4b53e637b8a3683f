"""ddp_rpc/main.py up to its first step, noting the most memory that each process adds while the
table is read.

Not by VmHWM, which counts the pages of PyTorch's libraries too. The system drops those during a
long read.
"""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from unittest import mock

import main as example
from figures import report, status_mb

from node_data import load_once_a_node


def watched_load(args: Namespace, *more: Any, **options: Any) -> Any:
    before = peak = status_mb("RssAnon")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(load_once_a_node, args, *more, **options)
        while wait([reading], timeout=0.02).not_done:
            peak = max(peak, status_mb("RssAnon"))
    report(args.out, node_mb=peak - before, file_mb=args.data.stat().st_size / 3e6)
    return reading.result()


if __name__ == "__main__":
    mock.patch.object(example, "run_trainer", lambda *_: None).start()
    mock.patch.object(example, "load_once_a_node", watched_load).start()
    example.main(example.arguments().parse())
