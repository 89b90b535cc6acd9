import csv
import io
import json
import shutil

import pytest
import torch
from PIL import Image

import freqdg
from freqdg.cli import kernels, main
from freqdg.ops.native import bilinear
from freqdg.ops.record import OPS
from freqdg.training.methods import default_settings
from freqdg.training.settings import recipe_names
from tests.datasets import CLASSES, counts, write_image
from tests.runs import arguments, result


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", *arguments(data, folder, method="famlp", steps=60)]) == 0
    return folder


def test_data_prints_what_it_found(data, capsys):
    assert main(["data", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["domains"] == counts(10)
    assert main(["data", str(data)]) == 0
    assert "90 images, 3 domains, 3 classes" in capsys.readouterr().out


def test_eval_repeats_the_runs_score_and_matches_classes_by_name(data, run, tmp_path, capsys):
    assert main(["eval", str(run), "--data", str(data), "--json", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["domains"]["Real_World"]["accuracy"] == result(run)["target_accuracy"]
    shutil.copytree(data / "Art/train", tmp_path / "new/Train")
    assert main(["eval", str(run), "--data", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["domains"] == {
        "new": {"accuracy": 100, "images": 10, "trained_on": 9, "unseen_accuracy": 100}
    }
    write_image(tmp_path / "new/zebra/0.png")
    assert main(["eval", str(run), "--data", str(tmp_path)]) == 1
    assert "zebra" in capsys.readouterr().err


def test_predict_names_the_class_and_goes_on_past_a_bad_file(data, run, capsys):
    assert main(["predict", str(run), "missing.png", str(data / "Art/dog")]) == 1
    out, err = capsys.readouterr()
    assert [line.split("\t")[1] for line in out.splitlines()] == ["dog"] * 10 and "missing.png" in err


def test_eval_marks_the_images_that_the_model_trained_on(data, run, capsys):
    assert main(["eval", str(run), "--data", str(data), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["domains"]
    assert {name: score["trained_on"] for name, score in scores.items()} == {"Art": 27, "Real_World": 0, "sketch": 27}
    assert scores["Art"]["unseen_accuracy"] == result(run)["sources"]["Art"]
    assert main(["eval", str(run), "--data", str(data)]) == 0 and "trained on" in capsys.readouterr().out


def test_predict_gives_the_top_classes_as_csv_and_json(data, run, tmp_path, capsys):
    image = shutil.copy(data / "Art/dog/0.png", tmp_path / 'a, "b".png')
    assert main(["predict", str(run), str(image), "--top", "9", "--csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    chances = [float(row[f"probability{rank}"]) for rank in ("", "_2", "_3")]
    assert (row["path"], row["class"], {row["class_2"], row["class_3"]}) == (str(image), "dog", {*CLASSES} - {"dog"})
    assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(1, abs=1e-5)
    assert main(["predict", str(run), str(image), "--top", "2", "--json"]) == 0
    assert [pair["class"] for pair in json.loads(capsys.readouterr().out)["top"]] == ["dog", row["class_2"]]


def test_help_lists_the_recipes_and_every_key(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    assert [name for name in (*default_settings(), *recipe_names(), "rates.decoder") if name not in shown] == []


def test_the_weights_file_alone_is_a_whole_model(data, run, tmp_path):
    shutil.copy(run / "model.safetensors", tmp_path)
    model, path = freqdg.load_model(tmp_path), data / "sketch/train/0.png"
    assert model.classes == list(CLASSES) and not model.training
    assert torch.equal(model.preprocess(path), model.preprocess(Image.open(path)))
    assert model(model.preprocess(path)[None]).argmax() == 2


def test_the_demonstration_says_what_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--steps", "2", "--set", "evaluations=1"]) == 0
    assert "a demonstration, not Digits-DG" in capsys.readouterr().out
    (folder,) = (tmp_path / "runs").iterdir()
    assert result(folder)["target_images"] == 599


def test_a_wrong_or_missing_target_lists_the_domains(data, capsys):
    for flags in ([], ["--target", "photo"]):
        assert main(["train", "--data", str(data), *flags]) == 1
        assert "Art, Real_World, sketch" in capsys.readouterr().err


def test_check_passes_and_fails_on_a_wrong_kernel(monkeypatch, capsys):
    assert main(["check"]) == 0
    assert capsys.readouterr().out.count(" ok") == 39
    monkeypatch.setattr(kernels, "OPS", {"pool": OPS["bilinear_pool"]})
    real = bilinear.forward
    monkeypatch.setattr(bilinear, "forward", lambda *args: [1.0001 * x for x in real(*args)])
    assert main(["check", "--device", "cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out
    monkeypatch.setattr(bilinear, "forward", lambda a, *rest: 1 / 0 if a.dtype == torch.float32 else real(a, *rest))
    assert main(["check", "--device", "cpu"]) == 1
    out = capsys.readouterr().out
    assert "FAILED: ZeroDivisionError" in out and out.count(" ok") == 2
