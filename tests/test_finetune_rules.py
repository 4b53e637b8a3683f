"""llm_finetune keeps a user's changes, resumes only its own job, and runs no snapshot's code."""

import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from harness.finetuning import (
    FINETUNE,
    chats,
    distance,
    refusal,
    run_many,
    succeeded,
    write_model,
    write_rows,
)
from harness.jobs import FSDP
from llm_tutorial_series.support.saving import checksum

EDITED = ["model/generation_config.json", "model/chat_template.jinja", "adapter/README.md"]
# Rank 0 can write no more once the export has begun.
FULL_DISK = """
import os, peft, resource, signal, transformers
def build(cls, *words, real=transformers.PreTrainedModel._get_dtype_plan):
    if os.environ["RANK"] == "0" and os.path.exists("out/snapshots"):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    return real(cls, *words)
transformers.PreTrainedModel._get_dtype_plan = build
"""


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


def write_metadata(snapshot, metadata):
    (snapshot / ".metadata").write_bytes(pickle.dumps(metadata))
    (snapshot / ".metadata.crc").write_bytes(checksum(snapshot / ".metadata"))


def put_code_in_the_metadata(snapshot):
    write_metadata(snapshot, MakesADirectory())


def put_code_in_a_tensors_place(snapshot):
    metadata = pickle.loads((snapshot / ".metadata").read_bytes())
    name = next(name for name in metadata.state_dict_metadata if name.startswith("model."))
    metadata.state_dict_metadata[name] = BytesStorageMetadata()
    torch.save(MakesADirectory(), snapshot / "code")
    place = type(next(iter(metadata.storage_data.values())))
    metadata.storage_data[MetadataIndex(name)] = place(
        "code", 0, (snapshot / "code").stat().st_size
    )
    write_metadata(snapshot, metadata)


@pytest.fixture
def job(tmp_path):
    words = ["--model", write_model(tmp_path / "base", "llama"), "--global_batch_size", 6]
    words += ["--data", write_rows(tmp_path / "chats.jsonl", chats(30)), "--lr", 0.003]
    return [*words, "--save_every_steps", 2, "--schedule", "constant", "--warmup_steps", 0]


def test_edits_damage_another_base_and_code_in_a_snapshot(job, launch, tmp_path):
    lora = [*job, "--lora_rank", 2]
    shutil.copytree(tmp_path / "base", tmp_path / "revised")
    revised = [*lora, "--model", tmp_path / "revised"]
    first = {"edited": lora, "unbroken": job, "other base": revised}
    logs = run_many(launch, 2, {name: [*words, "--steps", 4] for name, words in first.items()})
    assert all(map(succeeded, logs.values()))

    for name in EDITED:
        (tmp_path / "edited" / name).write_text("mine")
    shutil.copytree(tmp_path / "edited", tmp_path / "longer")
    mine = ["best/config.json", "snapshots/step-2/notes.md", "model/model.safetensors"]
    for name in mine:
        (tmp_path / "longer" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "longer" / name).write_text("mine")
    for name in ("damaged", "position", "metadata", "entry"):
        shutil.copytree(tmp_path / "unbroken", tmp_path / name)
    with open(tmp_path / "damaged/snapshots/step-4/__1_0.distcp", "r+b") as file:
        file.seek(os.path.getsize(file.name) // 2)
        file.write(bytes(4096))
    position = tmp_path / "position/snapshots/step-4/progress.json"
    position.write_text(position.read_text().replace('"step": 4', '"step": 5', 1))
    put_code_in_the_metadata(tmp_path / "metadata/snapshots/step-4")
    put_code_in_a_tensors_place(tmp_path / "entry/snapshots/step-4")
    weights = load_file(tmp_path / "revised/model.safetensors")
    weights = {name: weight + 0.01 for name, weight in weights.items()}
    save_file(weights, tmp_path / "revised/model.safetensors", {"format": "pt"})
    export = (tmp_path / "other base/model/model.safetensors").read_bytes()

    resumed = ("unbroken", "damaged", "position", "metadata", "entry")
    runs = {name: [*job, "--steps", 6] for name in resumed}
    runs |= {"edited": [*lora, "--steps", 4], "longer": [*lora, "--steps", 10]}
    logs = run_many(launch, 2, runs | {"other base": [*revised, "--steps", 6]})

    assert succeeded(logs["edited"]).count("It stays as it is") == len(EDITED)
    assert {(tmp_path / "edited" / name).read_text() for name in EDITED} == {"mine"}
    assert succeeded(logs["longer"])
    kept = ["best.earlier-1/config.json", mine[1], "model/model.earlier-1.safetensors", *EDITED]
    assert {(tmp_path / "longer" / name).read_text() for name in kept} == {"mine"}
    assert not (tmp_path / "longer/snapshots/step-4").exists()
    for name in ("damaged", "position"):
        assert "step-4 is damaged" in succeeded(logs[name])
        assert distance(tmp_path / name / "model", tmp_path / "unbroken/model") == 0
    assert "has changed since other base was trained" in refusal(logs["other base"])
    assert (tmp_path / "other base/model/model.safetensors").read_bytes() == export
    assert "mkdir" in refusal(logs["metadata"]) and "pickle" in refusal(logs["entry"]).lower()
    assert not (tmp_path / "code ran").exists()


def test_a_full_disk_during_the_export_gets_one_line(job, launch, tmp_path):
    words = [2, FINETUNE, *job, "--steps", 1, "--out", "out"]
    launch.torchrun(*words, patch={"code": FULL_DISK}).refuses("cannot write", "Make room")
    assert (tmp_path / "out/snapshots/step-1").exists() and not (tmp_path / "out/model").exists()


def test_the_series_runs_no_code_from_a_snapshot(small_text, launch, tmp_path):
    words = [2, FSDP, "--data", small_text, "--seq_len", 16, "--out", "out", "--steps"]
    launch.torchrun(*words, 1).succeeds()
    snapshot = tmp_path / "out/snapshots/step-1"
    put_code_in_the_metadata(snapshot)
    launch.torchrun(*words, 2).refuses("mkdir", "could run code")
    assert not (tmp_path / "code ran").exists()
