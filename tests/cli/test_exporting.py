import json
import subprocess
import sys

import pytest
import torch

import freqdg
from freqdg.cli import main
from freqdg.ops import portable
from tests.datasets import CLASSES
from tests.oracles import error
from tests.runs import train

WITHOUT_FREQDG = """
import json, sys, torch
sys.modules["freqdg"] = None
program = torch.export.load(sys.argv[1], extra_files=(about := {"classes": ""}))
print(json.dumps([json.loads(about["classes"]), program.module()(torch.full((3, 3, 32, 32), 0.25)).tolist()]))
"""


@pytest.fixture(scope="module")
def ffdi(data, tmp_path_factory):
    train(data, folder := tmp_path_factory.mktemp("ffdi"), method="ffdi", steps=2)
    return folder


def test_a_program_runs_without_freqdg(ffdi, tmp_path):
    assert main(["export", str(ffdi), "--out", str(tmp_path / "model.pt2")]) == 0
    classes, logits = json.loads(
        subprocess.check_output([sys.executable, "-c", WITHOUT_FREQDG, tmp_path / "model.pt2"])
    )
    assert (
        classes == list(CLASSES)
        and error(torch.tensor(logits), freqdg.load_model(ffdi)(torch.full((3, 3, 32, 32), -0.5))) < 1e-4
    )


def test_famlp_runs_in_onnxruntime_on_unnormalised_images(data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    train(data, tmp_path, method="famlp", backbone="famlp_digits", steps=4, evaluations=1, optimizer="adamw")
    assert main(["export", str(tmp_path), "--format", "onnx", "--out", str(tmp_path / "net")]) == 0
    session, model, images = (
        onnxruntime.InferenceSession(tmp_path / "net"),
        freqdg.load_model(tmp_path),
        torch.rand(3, 3, 32, 32),
    )
    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == list(CLASSES) and json.loads(about["preprocess"])["size"] == 32
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    assert (
        model.blocks[0].fourier_filter.enhancement.up.any()
        and error(torch.tensor(logits), model(2 * images - 1)) < 1e-4
    )


def test_a_file_that_differs_from_the_model_is_not_written(ffdi, tmp_path, monkeypatch, capsys):
    real = portable.bilinear_classify
    monkeypatch.setattr(portable, "bilinear_classify", lambda *arguments: 1.01 * real(*arguments))
    assert main(["export", str(ffdi), "--out", str(tmp_path / "model.pt2")]) == 1
    assert "differ from the model's" in capsys.readouterr().err and not list(tmp_path.iterdir())
