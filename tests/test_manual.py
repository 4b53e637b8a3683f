"""The manual is true.

A page's `bash` blocks are run, and its `sh` blocks need a cluster or a download.
"""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch.distributed.run

from harness.jobs import FOLDERS, RECIPES, ROOT, SERIES

IN_FOLDERS = [page for folder in FOLDERS for page in sorted((ROOT / folder).glob("*.md"))]
IN_FOLDERS = [page for page in IN_FOLDERS if page.name != "DIFFS.md"] + [
    SERIES / "recipes/README.md"
]
MANUAL = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *IN_FOLDERS]
PAGES = [*MANUAL, *ROOT.glob("*/sample_data/README.md")]
WITH_COMMANDS = [page for page in MANUAL if "```bash" in page.read_text()]
SCRIPTS = [
    p for f in FOLDERS for p in sorted((ROOT / f).glob("*.py")) if '"__main__"' in p.read_text()
] + RECIPES
SOURCES = [p for p in ROOT.glob("[a-z]*/**/*") if p.parts[len(ROOT.parts)] not in ("runs", "build")]


def name(path):
    return str(path.relative_to(ROOT))


def shortened(words, folder):
    script = next((word for word in words if word.endswith(".py")), None)
    if script and script.endswith("check.py"):
        return words
    if folder.name == "llm_finetune" or "llm_finetune/" in words[1]:
        return words if script == "chat.py" else [*words, "--steps", "2"]
    if words[0] == "bash" and not script:
        script = re.search(r"read_arguments (\S+)", (folder / words[1]).read_text())[1]
    source = (
        folder / Path(words[1]).parent / script if words[0] == "bash" else folder / script
    ).read_text()
    if "recipe.add_arguments" in source or "import basics" in source:
        return [*words, "--steps", "2", "--eval_every", "2"]
    if '"total_epochs"' not in source:
        has_epochs = '"--epochs"' in source or "from recipe import" in source
        return words + ["--epochs", "1"] * has_epochs
    first = words.index(script) + 1 if script in words else 2
    first += "run_example.sh" in words and "".join(words[first : first + 1]).isdigit()  # PROCESSES.
    given = "".join(words[first : first + 1]).isdigit()
    return [*words[:first], "1", *words[first + 1 :]] if given else [*words, "1"]


@pytest.mark.parametrize("readme", WITH_COMMANDS, ids=name)
@pytest.mark.parametrize(
    "length", ["shortened", pytest.param("as written", marks=pytest.mark.exhaustive)]
)
def test_the_commands_run(readme, length, launch, tmp_path):
    for folder in [*FOLDERS, "tools"]:
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("runs", ".*")
        )
    cwd = tmp_path / readme.parent.relative_to(ROOT)
    lines = "".join(re.findall(r"```bash\n(.*?)```", readme.read_text(), re.DOTALL)).replace(
        "\\\n", " "
    )
    for line in lines.splitlines():
        words = shlex.split(line.removesuffix("&"), comments=True)
        words = [
            str(p) for word in words for p in (sorted(cwd.glob(word)) if "*" in word else [word])
        ]
        if length == "shortened":
            words = shortened(words, cwd)
        words = [str(cwd / w) if w.endswith(".py") and words[0] != "bash" else w for w in words]
        if words[0] == "bash":
            launch.command(*words, cwd=cwd, forked={})
        else:
            torchrun = {"torchrun": ["-m", "torch.distributed.run"], "python": []}[words[0]]
            launch.python(*torchrun, *words[1:], cwd=cwd)
        if not line.endswith("&"):
            assert all(job.succeeds().errors == [] for job in launch.jobs)
    assert any(job.stdout for job in launch.jobs)


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 26_000
    assert len((SERIES / "README.md").read_text().split()) <= 2_000


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_file_names_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https:)(.*?)\)", prose)
    ):
        path = (page.parent / target).resolve() if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
        if page in IN_FOLDERS:
            assert path.is_relative_to(ROOT / page.relative_to(ROOT).parts[0]), (
                f"{target} would be lost when the folder is copied"
            )
    known = [str(path) for path in [*ROOT.iterdir(), *SOURCES]]
    known += ["/train.py"]  # The reader's own.
    for file in re.findall(r"(?<![\w/.-])(?:\./)?([\w/]+\.(?:py|sh|md|svg))\b", page.read_text()):
        assert any(path.endswith(f"/{file}") for path in known), file


@pytest.mark.parametrize("script", SCRIPTS, ids=name)
def test_flags_are_documented_and_get_past_torchrun(script, launch):
    options = launch.python(script, "--help").succeeds().stdout.split("\noptions:")[1]
    spellings = [
        re.findall(r"--[\w-]+", line.split("  ")[1])
        for line in options.splitlines()
        if line[:4] == "  --"
    ]
    assert spellings and "(default: " in options
    manual = "".join(page.read_text() for page in IN_FOLDERS if page.parent == script.parent)
    for flags in spellings:
        assert flags[0].replace("_", "-") in flags
        assert re.search(rf"`{flags[0]}\b", manual), flags[0]
    for flag in itertools.chain(*spellings):
        parsed = torch.distributed.run.get_args_parser().parse_args([script.name, flag, "1"])
        assert parsed.training_script_args == [flag, "1"]


def test_plotting_several_runs(launch, tmp_path):
    for out, score in (("a $b$", "test_accuracy"), ("_c", "test_perplexity")):
        (tmp_path / out).mkdir()
        (tmp_path / out / "metrics.jsonl").write_text(
            f'{{"epoch": 1, "train_loss": 2, "{score}": 0.5}}\r\n\r\n'
        )
    plot = ROOT / "tools/plot_metrics.py"
    launch.python(plot, "a $b$", "_c/metrics.jsonl", "--picture", "p.svg").succeeds()
    texts = re.findall("<!-- (.*) -->", (tmp_path / "p.svg").read_text())
    assert {"a $b$", "_c/metrics.jsonl", "Held-out accuracy", "Held-out perplexity"} < set(texts)
    launch.python(plot, "missing").refuses("missing")
    launch.python(plot, SERIES / "README.md").refuses("is not the metrics.jsonl")
