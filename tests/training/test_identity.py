"""Which runs are the same, for resuming, default folders, sweeps and reports alike."""

import json
import shutil

import pytest
import safetensors.torch

import freqdg
from freqdg.analysis.report import build_tables
from freqdg.cli import main
from freqdg.data import open_dataset
from freqdg.training import identity
from freqdg.training.device import choose_device
from freqdg.training.plan import make_plan
from freqdg.training.settings import load_config
from freqdg.training.worker import Worker
from freqdg.training.world import World
from tests.datasets import write_image
from tests.runs import arguments


def train(data, out, *extra, method="erm"):
    return main(["train", *arguments(data, out, *extra, method=method, steps=3)])


def plan(data, **settings):
    config = load_config(None, {"data": str(data), "target": "Art", "backbone": "digits_cnn", **settings})
    return make_plan(config, open_dataset(data), World(choose_device("cpu")))


@pytest.fixture
def sweep(data, tmp_path, monkeypatch):
    """Plans a sweep without training it, and gives its runs' names and its rows' labels."""
    monkeypatch.setattr(Worker, "train", lambda *_: True)

    def run(*flags):
        if main(["sweep", "--data", str(data), "--backbone", "digits_cnn", "--out", str(tmp_path / "sweep"), *flags]):
            return None
        names = list(json.loads((tmp_path / "sweep/sweep.json").read_text())["runs"])
        return names, list(build_tables([tmp_path / "sweep"])[0].rows)

    return run


def test_other_pixels_under_the_same_names_are_another_run_and_another_table(data, tmp_path, capsys):
    other = shutil.copytree(data, tmp_path / "copy" / data.name)
    write_image(other / "Art/dog/0.png", label=1, seed=999)
    assert train(data, tmp_path / "runs/a") == 0 and train(other, tmp_path / "runs/a") == 1
    assert "the images' contents differ" in capsys.readouterr().err
    assert plan(data).default_folder() != plan(other).default_folder()
    assert train(other, tmp_path / "runs/b", "--seed", "1") == 0
    assert len({table.title for table in build_tables([tmp_path / "runs"])}) == 2


def test_weights_count_by_their_contents_and_not_their_path(data, tmp_path, capsys):
    def save(name):
        safetensors.torch.save_file(freqdg.create_model("digits_cnn", 3).state_dict(), tmp_path / name)

    def start(name, out="runs/a"):
        return train(data, tmp_path / out, "--set", f"weights={tmp_path / name}")

    save("w.safetensors")
    assert start("w.safetensors") == 0
    (tmp_path / "w.safetensors").rename(tmp_path / "moved.safetensors")
    assert start("moved.safetensors") == 0 and start("w.safetensors") == 0
    save("w.safetensors")
    assert start("w.safetensors") == 1 and "the weights file's contents differ" in capsys.readouterr().err
    assert start("w.safetensors", "runs/b") == 0 and len(build_tables([tmp_path / "runs"])[0].rows) == 2


def test_order_idle_settings_and_a_later_default_change_nothing(data, monkeypatch):
    first = plan(data, method="ffdi", rates={"decoder": 0.1, "auxiliary": 0.2})
    second = plan(data, method="ffdi", rates={"auxiliary": 0.2, "decoder": 0.1, "filter": 1.0}, lre_rank=2)
    second.description["config"] = dict(reversed(second.description["config"].items())) | {"later": 3}
    folder = first.default_folder()
    monkeypatch.setitem(identity._DEFAULTS, "later", 3)
    assert identity.differences(first.description, second.description) == [] and second.default_folder() == folder
    changed = plan(data, method="ffdi", rates={"decoder": 0.1, "auxiliary": 0.2}, noise=False)
    assert identity.differences(first.description, changed.description) == ["noise was True, now False"]


def test_a_run_stored_without_digests_keeps_its_default_folder_and_its_row(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, ours = tmp_path / f"runs/{data.name}-erm-Real_World-seed0-abc123", arguments(data, "", method="erm", steps=3)
    train(data, old), train(data, tmp_path / "runs/new", "--seed", "1")
    stored = json.loads((old / "config.json").read_text())
    del stored["data"]["content"], stored["weights_content"]
    (old / "config.json").write_text(json.dumps(stored))
    assert main(["train", *ours[:2], *ours[4:]]) == 0 and len(list((tmp_path / "runs").iterdir())) == 2
    (table,) = build_tables([tmp_path / "runs"])
    assert len(table.rows["erm"][0].values) == 2


def test_a_setting_of_another_method_is_named_once_and_makes_no_run_or_row(sweep, capsys):
    flags = "--target", "Art", "--seed", "0", "--methods", "erm", "ffdi", "--variant", "noise=false"
    names, rows = sweep(*flags, "--variant", "high=false")
    assert names == ["erm/Art/seed0", "ffdi-noise=false/Art/seed0", "ffdi-high=false/Art/seed0"]
    assert rows == ["erm", "ffdi high=false noise=true", "ffdi high=true noise=false"]
    assert capsys.readouterr().out.count("No effect on this erm run: noise\n") == 1


def test_train_names_idle_settings_too(data, tmp_path, capsys):
    assert train(data, tmp_path, "--set", "lre_rank=4", "rates.decoder=0.1") == 0
    assert "No effect on this erm run: lre_rank, rates.decoder\n" in capsys.readouterr().out
    assert train(data, tmp_path) == 0


@pytest.mark.parametrize("setting", ["noise=false", "learning_rate=0.3"])
def test_a_lone_variant_is_in_its_label(sweep, setting):
    assert sweep("--method", "ffdi", "--variant", setting)[1] == [f"ffdi {setting}"]


def test_a_lone_run_shows_the_part_that_it_lacks_and_rows_show_their_steps(data, tmp_path):
    train(data, tmp_path / "a", "--set", "noise=false", method="ffdi")
    assert list(build_tables([tmp_path])[0].rows) == ["ffdi noise=false"]
    train(data, tmp_path / "b", "--steps", "2")
    assert list(build_tables([tmp_path])[0].rows) == ["erm steps=2", "ffdi steps=3 noise=false"]


def test_a_sweep_takes_its_recipes_seed(sweep, tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 5")
    assert sweep("--recipe", str(tmp_path / "mine.toml"), "--target", "Art")[0] == ["ffdi/Art/seed5"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--variant", "seed=5"], "a variant cannot change seed"),
        (["--variant", "target=Art"], "a variant cannot change target"),
        (["--seeds", "1", "--set", "seed=5"], "seed is given both"),
        (["--set", "extends=ffdi-pacs"], "name a recipe with --recipe"),
        (["--set", "weights="], "weights is empty"),
        (["--method", "fact", "--set", "teacher=false"], "would leave nothing of fact"),
        (["--method", "famlp", "--backbone", "famlp_gf_s", "--set", "lff=false"], "lff=false cannot act"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(sweep, capsys, flags, message):
    assert sweep(*flags) is None and message in capsys.readouterr().err
