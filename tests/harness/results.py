"""Read and compare result directories."""

import json

import torch


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def weights(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def snapshot(out):
    return torch.load(out / "snapshot.pt", weights_only=True)


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}


def assert_close(out, reference, within):
    expected = reference if isinstance(reference, dict) else weights(reference)
    torch.testing.assert_close(weights(out), expected, atol=within, rtol=0)


def assert_same_run(out, reference):
    """The same bits, and each epoch once with the same figures."""
    assert_close(out, reference, 0)
    untimed = [[row | {"samples_per_s": None} for row in metrics(run)] for run in (out, reference)]
    assert untimed[0] == untimed[1]
    assert [row["epoch"] for row in untimed[0]] == list(range(1, len(untimed[0]) + 1))
