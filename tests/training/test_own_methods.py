"""A user's method and backbone, in a module of their own."""

import json
import sys

import pytest
import torch

import freqdg
from freqdg.analysis.report import build_tables
from freqdg.cli import main
from freqdg.errors import UserError
from freqdg.training.settings import load_config
from tests.runs import assert_identical, interrupt_at, train

MODULE = """
import timm
import torch
from torch import nn

import freqdg


@timm.models.register_model
def my_net(pretrained=False, num_classes=0, **_):
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, num_classes))


class Tempered(freqdg.Method):
    class Settings(freqdg.Method.Settings):
        parts = {"offsets": "model"}
        heat: float = 2.0
        widths: tuple[int, ...] = (1, 2)
        steps: int | None = 100
        learning_rate: float = 0.001
        radius: float = 0.5
        weight_decay: float = 0.125

    def __init__(self, model, config, task):
        super().__init__(model, config, task)
        self.register_buffer("calls", torch.zeros(()))
        self.offset = nn.Parameter(torch.zeros(len(task.classes)))

    @staticmethod
    def extend(model, config):
        return nn.Sequential(model, nn.PReLU(init=config.radius))

    def forward(self, batch, images):
        self.calls += 1
# a comment in the margin
        logits = self.model(images) / self.config.heat + self.offset
        return {"loss": nn.functional.cross_entropy(logits, batch.labels), "calls": self.calls}
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes the module into the current folder, and gives its name."""
    (tmp_path / f"{tmp_path.name}.py").write_text(MODULE.replace("my_net", f"{tmp_path.name}_net"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path.name


def test_its_own_defaults_are_not_overruled_by_our_recipes(mine):
    config = load_config(None, {"method": f"{mine}:Tempered", "backbone": "digits_cnn"})
    assert (config.heat, config.radius, config.weight_decay, config.flip) == (2, 0.5, 0.125, False)
    assert (config.steps, config.learning_rate) == (100, 0.001)
    assert load_config(None, {"method": f"{mine}:Tempered", "epochs": 3, "widths": [4]}).model_dump(
        include={"steps", "widths"}
    ) == {"steps": None, "widths": (4,)}
    with pytest.raises(UserError, match=r"unknown key 'haet' \(is it 'heat'"):
        load_config(None, {"method": f"{mine}:Tempered", "haet": 1})


def test_it_resumes_loads_and_is_fine_tuned(mine, data, tmp_path, monkeypatch, capsys):
    method = f"{mine}:Tempered"
    train(data, "whole", method=method, radius=0.25)
    assert (
        "calls" in (rows := (tmp_path / "whole/metrics.jsonl").read_text())
        and json.loads(rows.splitlines()[0])["calls"] == 1
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 4)
        train(data, "resumed", method=sys.modules[mine].Tempered, radius=0.25)
    train(data, "resumed", method=method, radius=0.25)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
    assert main(["analyze", "whole", "--images", "1"]) == 0
    train(data, "tuned", method=None, backbone=None, init_from="whole", learning_rate=0.0)
    slopes = [freqdg.load_model(name)[1].weight.item() for name in ("whole", "tuned")]
    assert slopes[0] == slopes[1] == pytest.approx(0.25, abs=0.1) and slopes[0] != 0.25


def test_other_code_is_another_run_but_another_comment_is_not(mine, data, tmp_path):
    def edited(old, new):
        (tmp_path / f"{mine}.py").write_text(MODULE.replace("@timm.models.register_model", "").replace(old, new))
        sys.modules.pop(mine, None)
        return train(data, "run", method=f"{mine}:Tempered")

    assert edited("", "") == edited("+= 1", "+=   1  # one more")
    with pytest.raises(UserError, match="the method's code differs"):
        edited("+= 1", "+= 2")


def test_a_forward_may_take_gradients_of_its_own(data, tmp_path):
    class Irm(freqdg.Method):
        def forward(self, batch, images):
            scale = torch.ones((), requires_grad=True)
            error = torch.nn.functional.cross_entropy(self.model(images) * scale, batch.labels)
            return {"loss": error + torch.autograd.grad(error, scale, create_graph=True)[0] ** 2}

    assert train(data, tmp_path, method=Irm, steps=2)["selected_step"] in (1, 2)


def test_a_sweep_gives_it_its_variants_and_a_stored_file_imports_nothing(mine, data, tmp_path, capfd):
    flags = ["--data", str(data), "--import", mine, "--backbone", f"{mine}_net", "--steps", "2", "--image-size", "16"]
    flags += ["--target", "Art", "--seed", "0", "--out", "sweep", "--variant", "heat=1", "--variant", "heat=3"]
    assert main(["sweep", *flags, "--set", "rates.offsets=0.1", "--methods", "erm", f"{mine}:Tempered"]) == 0
    rows = build_tables([tmp_path / "sweep"])[0].rows
    assert [word for label in rows for word in label.split() if "heat" in word] == ["heat=1.0", "heat=3.0"] and all(
        r[0].values for r in rows.values()
    )
    path = next(tmp_path.glob("sweep/*heat=1/Art/seed0/model.safetensors"))
    path.write_bytes(path.read_bytes().replace(f"{mine}:Tempered".encode(), f"{mine[:-1]}x:Unwanted".encode()))
    (tmp_path / f"{mine[:-1]}x.py").write_text("raise SystemExit('imported')")
    assert main(["predict", str(path), str(data / "Art")]) == 1 and "--import MODULE" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("coral", "erm, fact, famlp, ffdi, groupdro, or package.module:Class"),
        ("no_such_module:A", "could not import no_such_module"),
        ("mine.py:A", "not a module's name"),
        ("json:JSONDecoder", "subclass of freqdg.Method"),
        (
            type("Bare", (freqdg.Method,), {"forward": lambda *_: torch.zeros(())}),
            'a dict of scalar tensors, with "loss"',
        ),
    ],
)
def test_what_is_no_method_is_explained(data, tmp_path, method, message):
    with pytest.raises(UserError, match=message):
        train(data, tmp_path / "run", method=method)
    assert not (tmp_path / "run").exists()
