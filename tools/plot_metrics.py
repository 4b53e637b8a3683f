"""Draw the learning curves of one or more runs.

python tools/plot_metrics.py runs/single_gpu runs/multigpu_torchrun --picture curves.png
"""

import argparse
import json
import sys
from pathlib import Path

PANELS = {
    "train_loss": "Training loss",
    "test_loss": "Held-out loss",
    "test_accuracy": "Held-out accuracy",
    "test_perplexity": "Held-out perplexity",
}
NOT_SCORES = (
    "epoch",
    "step",
    "world_size",
    "test_count",
    "samples_per_s",
    "max_staleness",
    "mean_staleness",
)
Rows = list[dict[str, float]]


def read_metrics(path: Path) -> Rows:
    try:
        encoding = json.detect_encoding(raw := path.read_bytes())
        lines = [json.loads(line) for line in raw.decode(encoding).splitlines() if line.strip()]
        rows = [{name: float(row[name]) for name in row if row[name] is not None} for row in lines]
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}. Give the --out directory of a run.")
    except (ValueError, TypeError):
        rows = []
    if not rows or not all({"epoch", "train_loss"} <= row.keys() for row in rows):
        sys.exit(
            f"error: {path} is not the metrics.jsonl of a run that finished an epoch. Give one "
            "that is."
        )
    return rows


def draw(runs: dict[str, Rows], picture: Path) -> None:
    try:
        from matplotlib import rcParams, ticker
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: plotting needs matplotlib: pip install matplotlib.")
    rcParams["text.parse_math"] = False  # A directory's name may hold dollar signs.
    found = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    names = [name for name in found if name not in NOT_SCORES]
    figure = Figure(figsize=(3.4 * len(names), 3.4), layout="constrained")
    panels = figure.subplots(1, len(names), squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        for rows in runs.values():  # A run without this score still takes its turn of the colours.
            panel.plot([row["epoch"] for row in rows], [row.get(name) for row in rows], marker=".")
        panel.set(title=PANELS.get(name, name), xlabel="epoch")
        panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
        if name == "test_accuracy":
            panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    figure.legend(panels[0].lines, runs, loc="outside lower center", ncols=3, frameon=False)
    try:
        figure.savefig(picture, dpi=100)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {picture} ({error}). Give --picture a name like curves.png.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "runs", type=Path, nargs="+", help="--out directories, or their metrics.jsonl"
    )
    parser.add_argument(
        "--picture", type=Path, default=Path("curves.png"), help="(default: curves.png)"
    )
    args = parser.parse_args()
    draw(
        {
            str(run): read_metrics(run / "metrics.jsonl" if run.is_dir() else run)
            for run in args.runs
        },
        args.picture,
    )
    print(f"Wrote {args.picture}.")


if __name__ == "__main__":
    main()
