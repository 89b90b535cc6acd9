"""Damaged runs, absurd settings and a lack of memory: each gets a clear error, and leaves nothing in the way."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from freqdg.cli import main
from freqdg.data import images, memory, open_dataset, store
from tests.datasets import write_image, write_tree
from tests.runs import arguments, interrupt_at, losses, result


def train(data, out, *extra, **options):
    return main(["train", *arguments(data, out, *extra, **{"method": "erm", "steps": 3} | options)])


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert train(data, folder) == 0
    return folder


@pytest.fixture(scope="module")
def stopped(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 2)
        assert train(data, folder) == 130
    return folder


@pytest.fixture
def run(stopped, tmp_path):
    """Stopped before its last step."""
    return shutil.copytree(stopped, tmp_path / "run")


def zero(path):
    with path.open("r+b") as file:
        file.seek((size := path.stat().st_size) // 2)
        file.write(bytes(min(4096, size // 4)))


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "metrics.jsonl", "config.json"])
def test_zeros_inside_a_stored_file_are_noticed(data, run, capsys, name):
    zero(run / name)
    assert train(data, run) == 1 and f"{name} is damaged" in capsys.readouterr().err


def test_damaged_weights_are_never_used(data, run, tmp_path, capsys):
    zero(path := run / "model.safetensors")
    assert main(["predict", str(run), str(data / "Art/dog")]) == 1
    assert train(data, tmp_path / "next", "--set", f"weights={path}") == 1
    assert capsys.readouterr().err.count("does not match its checksum") == 2


def test_lost_weights_stop_a_resume(data, run, capsys):
    (run / "model.safetensors").unlink()
    assert train(data, run) == 1 and "has lost its model.safetensors" in capsys.readouterr().err


def test_a_cut_log_is_not_appended_to_and_may_be_given_up(data, run, capsys):
    os.truncate(run / "metrics.jsonl", 100)
    assert train(data, run) == 1 and "it has 100 of the" in capsys.readouterr().err
    (run / "metrics.jsonl").unlink()
    assert train(data, run) == 0 and len(losses(run)) == 1


@pytest.mark.parametrize("name", ["config.json", "result.json"])
def test_no_missing_key_gives_a_traceback(data, finished, tmp_path, name):
    folder, whole = shutil.copytree(finished, tmp_path / "run"), json.loads((finished / name).read_text())
    cuts = [{k: v for k, v in whole.items() if k != key} for key in whole]
    for part in {"config", "data"} & whole.keys():
        cuts += [whole | {part: {k: v for k, v in whole[part].items() if k != key}} for key in whole[part]]
    outcomes = set()
    for cut in cuts:
        (folder / name).write_text(json.dumps(cut))
        outcomes |= {main(["report", str(folder)]), train(data, folder)}
    assert outcomes == {0, 1}


def test_after_a_divergence_the_advised_rate_may_use_the_same_folder(data, tmp_path, capsys):
    assert train(data, tmp_path, "--set", "learning_rate=1e30", steps=30) == 1
    assert "another --out" not in capsys.readouterr().err
    assert train(data, tmp_path) == 0
    assert json.loads((tmp_path / "config.json").read_text())["config"]["learning_rate"] == 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", "9" * 23], "seed is 9999"),
        (["--set", "evaluations=1000000000000"], "evaluations is"),
        (["--batch-size", "100000000"], "batch_size is"),
        (["--image-size", "100000"], "image_size is"),
        (["--image-size", "4000", "--batch-size", "30000"], "GiB of memory"),
        (["--backbone", "vgg11", "--image-size", "16", "--set", "pretrained=false"], "fails at an image size of 16"),
    ],
)
def test_absurd_settings_are_refused_before_anything_is_written(data, tmp_path, capsys, flags, message):
    assert train(data, tmp_path / "run", *flags) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_image_cache_keeps_within_this_processs_share_of_the_memory(data, monkeypatch):
    def keeps():
        return store.ImageStore(open_dataset(data), np.arange(90), 32, torch.device("cpu")).kept is not None

    free = psutil.virtual_memory()._replace(available=1 << 20)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: free)
    assert keeps()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert not keeps()


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")], ids=repr)
def test_running_out_of_memory_is_not_a_damaged_image(data, tmp_path, monkeypatch, capsys, error):
    def decode(*_):
        raise error

    monkeypatch.setattr(images, "decode", decode)
    assert train(data, tmp_path, "--set", "skip_unreadable=true") == 1
    assert capsys.readouterr().err.startswith("freqdg train: out of memory")


def test_escape_codes_in_names_never_reach_the_terminal(tmp_path, capsys):
    data, run = tmp_path / "\x1b[2Jset", tmp_path / "run"
    write_tree(data, 10, "{domain}\x1b[31m/{name}\x9b1m/{i}.png")
    (data / "\x1b]0;title\x07.md").touch()
    target = "--target", "Art\x1b[31m"
    assert train(data, run) == 1 and train(data, run, *target) == 0
    for command in (["data", data], ["report", run], ["eval", run, "--data", data], ["predict", run, data]):
        assert main(list(map(str, command))) == 0
    shown = "".join(capsys.readouterr())
    assert r"Art\x1b[31m" in shown and not set("\x1b\x9b\x07") & set(shown)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_sweeps_worker_dies_with_it(data, tmp_path, stop):
    flags = arguments(data, tmp_path, "--seed", "0", method="erm", steps=10**6)
    with subprocess.Popen([sys.executable, "-P", "-m", "freqdg", "sweep", *flags]) as sweep:
        while not list(tmp_path.rglob("metrics.jsonl")):
            assert sweep.poll() is None
            time.sleep(0.1)
        family = psutil.Process(sweep.pid).children()
        getattr(sweep, stop)()
    deadline = time.monotonic() + 30
    while (alive := [child for child in family if is_alive(child)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for child in alive:
        child.kill()
    assert family and not alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("left_out", ["train", "validation"])
def test_domains_called_train_and_validation_can_each_be_the_target(tmp_path, with_lists, left_out):
    for domain, count in (("train", 5), ("validation", 4)):
        names = [(f"{name}/{i}.png", label) for label, name in enumerate(("bus", "car")) for i in range(count)]
        for i, (name, label) in enumerate(names):
            write_image(tmp_path / "visda" / domain / name, label, 100 * count + i)
        if with_lists:
            (tmp_path / "visda" / domain / "image_list.txt").write_text("".join(f"{n} {c}\n" for n, c in names))
    assert train(tmp_path / "visda", tmp_path / "run", "--target", left_out) == 0
    assert result(tmp_path / "run")["target_images"] == {"train": 10, "validation": 8}[left_out]
