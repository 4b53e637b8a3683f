"""The results as the Markdown of docs/performance.md."""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ratios import BASELINES, HOOK, median, ratios, speed_over

Runs = dict[str, list[dict[str, Any]]]


def table(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [
        header,
        " | ".join(["---"] * (header.count("|") + 1)),
        *(" | ".join(map(str, row)) for row in rows),
    ]
    return "\n".join(f"| {line} |" for line in lines)


def spread(values: list[float], digits: int = 2) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def ratio_table(results: dict[str, Any]) -> str:
    rows = (
        [work, against, spread(rounds), len(rounds)] for work, against, rounds in ratios(results)
    )
    return table("Work | Against | Our speed, as a multiple | Rounds", rows)


def sparse_hook(runs: Runs) -> str:
    rows = []
    for name in runs["hook"][0]["trainers"]:
        rounds = [found["trainers"][name] for found in runs["hook"]]
        label = (BASELINES | {HOOK: "RPC hook"})[name]
        rows.append(
            [
                label,
                spread([found["step_ms"] for found in rounds], 1),
                f"{median(rounds, 'bytes_sent'):,.0f}",
            ]
        )
    return table("Table's gradient by | Step, ms | Bytes a trainer sends a step", rows)


def snapshots(runs: Runs) -> str:
    rounds = zip(runs["each step"], runs["each epoch"], strict=True)
    cost = spread([often["step_ms"] - seldom["step_ms"] for often, seldom in rounds], 1)
    size = median(runs["each step"], "snapshot_bytes") / 1e6
    step = median(runs["each epoch"], "step_ms")
    return (
        f"A snapshot of the `cnn` is {size:.1f} MB. It costs {cost} ms, and a step {step:.1f} ms."
    )


def options(runs: Runs) -> str:
    rows = [
        [
            f"`{name}`",
            spread(speed_over(rounds, runs["no option"])),
            f"{median(rounds, 'start_up_s'):.0f}",
        ]
        for name, rounds in runs.items()
        if name != "no option"
    ]
    return table("Option | Speed, as a multiple of lesson 5 without it | Start-up, s", rows)


def to_90(runs: Runs) -> str:
    seconds = {name: rounds[0]["seconds_to_90"] for name, rounds in runs.items()}
    return table(
        "Run | Seconds from launch to 90%",
        [[n, f"{s:.0f}" if s else "never"] for n, s in seconds.items()],
    )


def tenfold(runs: Runs) -> str:
    rows = []
    for kind in ("images", "text", "table"):
        small = runs[f"{kind} x1"][0]
        large = runs[f"{kind} x10"][0]
        cells = [
            f"{small[k]:,.0f} to {large[k]:,.0f} ({large[k] / small[k]:.1f}x)"
            for k in ("seconds", "peak_mb")
        ]
        rows.append([kind, *cells, f"{large['first_epoch_s'] / small['first_epoch_s']:.1f}x"])
    return table("Data | Seconds, launch to exit | Peak MB | Training time alone", rows)


def memory(runs: Runs) -> str:
    save, load, csv = (runs[name][0] for name in ("save", "load", "table"))
    state = save["snapshot_bytes"] / 1e6
    rows = [
        ("Saving a snapshot", state, save["save_mb"]),
        ("Loading it", state, load["load_newest_mb"]),
        ("Reading a CSV, all of `ddp_rpc`'s three processes", csv["file_mb"], csv["node_mb"]),
    ]
    cells = (
        [work, f"{size:,.0f}", f"{extra:,.0f}", f"{extra / size:.2f}"] for work, size, extra in rows
    )
    return table(
        "Work | File, MB | Extra memory at the peak, MB | As a multiple of the file", cells
    )


def save_pause(runs: Runs) -> str:
    background = runs["100m"][0]["background_s"]
    blocking = runs["100m"][0]["blocking_s"]
    return (
        "With `--model 100m` on two ranks, a background save pauses training for "
        f"{background:.2f} s and a blocking one for {blocking:.2f} s: {background / blocking:.2f} "
        "of it. Each is the median of three."
    )


def slow_link(runs: Runs) -> str:
    rows = []
    for model in ("cnn", "mlp"):
        ours = runs[f"{model} local SGD"][-1]
        ddp = runs[f"{model} DDP"][-1]
        cells = (f"{run['accuracy']:.2%} after {run['seconds']:.0f} s" for run in (ddp, ours))
        rows.append([f"`{model}`", *cells, f"{ddp['seconds'] / ours['seconds']:.1f}"])
    return table("Model | DDP | `local_sgd.py --sync_every 20` | Times sooner", rows)


def replicas(runs: Runs) -> str:
    rate = runs["fsdp.py"][0]["tokens_per_s"]
    return f"`fsdp.py --replicas 2 --accumulate 4` trains {rate:,.0f} tokens a second on that link."


def split_memory(runs: Runs) -> str:
    layouts = ("one process", "four ranks")

    def figures(work: str, name: str) -> list[float]:
        return [runs[f"{work}, {layout}"][0][name] for layout in layouts]

    peaks = zip(figures("long", "peak_mb"), figures("short", "peak_mb"), strict=True)
    found = {
        "A long sequence's activations, `--cp 4`": [long - short for long, short in peaks],
        "The experts' weights and moments, `--ep 4`": figures("experts", "experts_mb"),
    }
    rows = [
        [name, f"{one:,.0f}", f"{four:,.0f}", f"{four / one:.2f}"]
        for name, (one, four) in found.items()
    ]
    return table("Memory | One process, MB | The largest of four ranks, MB | As a share", rows)


def stream_reading(runs: Runs) -> str:
    rows = [
        [
            name,
            f"{found['opens'] / found['shards']:.2f}",
            f"{found['extra_mb'] / 2:.0f}",
            f"{found['counting_s'] / found['epoch_s']:.2f}",
        ]
        for name, (found,) in runs.items()
    ]
    columns = [
        "Shards x samples",
        "Times that a rank opens each shard that it reads",
        "A rank's peak MB above its imports",
        "Counting, as a share of the epoch's time",
    ]
    return table(" | ".join(columns), rows)


def tokenising(runs: Runs) -> str:
    rounds = runs["fsdp.py"]

    def work(name: str, start_up: str) -> list[float]:
        return [found[f"{name}_s"] - found[f"{start_up}_cached_s"] for found in rounds]

    def over(numerators: list[float], denominators: list[float]) -> str:
        return spread([a / b for a, b in zip(numerators, denominators, strict=True)])

    def each(name: str) -> list[float]:
        return [found[name] for found in rounds]

    one = work("one", "one")
    two = work("two", "two")
    growth = [found["large_start_ms"] - found["small_start_ms"] for found in rounds]
    rows = [
        ["One thread, s", spread(one, 1)],
        ["Two ranks, as a multiple of one thread's speed", over(one, two)],
        ["The same, with start-up included", over(each("one_s"), each("two_s"))],
        [
            "After a kill at 70%: share of the tokens still to make",
            spread(each("after_kill_share")),
        ],
        ["The same, as a share of the time", over(work("after_kill", "two"), two)],
        ["A cached start's growth from 15 to 150 MB, ms", spread(growth, 1)],
        ["One read of the 150 MB, from the page cache, ms", spread(each("large_read_ms"), 1)],
    ]
    return table("Figure | Median (range)", rows)


def checker(runs: Runs) -> str:
    rows = []
    for name, rounds in runs.items():
        if "launch_s" in rounds[0]:
            seconds = [f"{median(rounds, key):.1f}" for key in ("launch_s", "check_s")]
            multiples = [found["check_s"] / found["launch_s"] for found in rounds]
            rows.append([f"`{name}`", *seconds, spread(multiples, 1)])
    short, long = runs["memory"]
    memory = (
        f"A watched rank's memory peaks at {short['peak_mb']:.0f} MB after {short['steps']:,} "
        f"steps and at {long['peak_mb']:.0f} MB after {long['steps']:,}. Its model has a "
        f"million weights, and it adds {long['record_bytes']:,.0f} bytes of records a step."
    )
    header = "Script | One plain launch, s | All checks, s | As a multiple"
    return f"{table(header, rows)}\n\n{memory}"


def finetune_memory(runs: Runs) -> str:
    names = ("one process", "four ranks", "tiny", "tiny, tenfold")
    one, four, tiny, tenfold = (runs[name][0]["peak_mb"] for name in names)
    rows = [
        ["One process", f"{one:,.0f}", ""],
        ["The largest of four ranks", f"{four:,.0f}", f"{four / one:.2f} of one process's"],
        ["The tiny model, which is mostly imports", f"{tiny:,.0f}", ""],
        ["The same with ten times the data", f"{tenfold:,.0f}", f"{tenfold / tiny:.2f} of that"],
    ]
    share = (four - tiny) / (one - tiny)
    above = f"Above the tiny model's run, a rank of four takes {share:.2f} of one process's memory."
    return f"{table('Run | Peak MB | As a share', rows)}\n\n{above}"


def machines(results: dict[str, Any]) -> str:
    """A comparison is made on one machine, but the next may be made on another."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    others: dict[str, list[str]] = {}
    for comparison in results["comparisons"].values():
        if (machine := comparison.get("hardware", results["hardware"])) != results["hardware"]:
            others.setdefault(machine, []).append(comparison["title"])
    exceptions = (
        f" These were measured on {name}: {'; '.join(titles)}." for name, titles in others.items()
    )
    return f"Measured on {results['hardware']}, with {versions}.{''.join(exceptions)}"


def tables(results: dict[str, Any]) -> dict[str, str]:
    sections = {
        "machine": machines(results),
        "ratios": ratio_table(results),
    }
    writers = [sparse_hook, snapshots, options, to_90, tenfold, memory, save_pause, slow_link]
    writers += [stream_reading, replicas, split_memory, tokenising, checker, finetune_memory]
    for write in writers:
        if comparison := results["comparisons"].get(write.__name__):
            sections[write.__name__] = write(comparison["runs"])
    return sections


def fill_in(page: Path, sections: dict[str, str]) -> None:
    """Replace what stands between each <!-- name --> and the next <!-- end -->."""
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = marked.sub(
        lambda found: f"{found[1]}\n{sections[found[2]]}\n\n{found[3]}", page.read_text("utf-8")
    )
    page.write_text(text, "utf-8")
