"""The speed ratios, as a picture."""

import statistics
from pathlib import Path
from typing import Any

from ratios import ratios


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = ratios(results)[::-1]
    figure = Figure(figsize=(9, 1.4 + 0.27 * len(rows)), layout="constrained")
    panel = figure.subplots()
    for y, row in enumerate(rows):
        middle = statistics.median(row.rounds)
        panel.barh(y, middle - 1, left=1, color="#4c78a8" if middle >= 1 else "#e8a04c")
        panel.plot([min(row.rounds), max(row.rounds)], [y, y], color="#333333", linewidth=1)
        panel.text(1.01, y, f"{middle:.2f}", transform=panel.get_yaxis_transform(), va="center")
    panel.axvline(1, color="grey", linewidth=1)
    panel.set_xscale("log")
    panel.minorticks_off()
    panel.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], [f"{tick:g}x" for tick in ticks])
    panel.set_yticks(
        range(len(rows)), [f"{row.work.replace('`', '')}  vs  {row.against}" for row in rows]
    )
    panel.set_xlabel("Bar: median, orange where the baseline is faster.\nLine: all rounds.")
    panel.margins(y=0.01)
    figure.suptitle("Our speed as a multiple of each baseline's")
    figure.savefig(path, dpi=100)
