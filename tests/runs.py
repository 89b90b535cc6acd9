"""Helpers for tests that train."""

import json

import torch

import freqdg
from freqdg.data.store import Batch
from freqdg.training.assembly import build_method
from freqdg.training.methods import find_method
from freqdg.training.methods.base import Task
from freqdg.training.run_folder import read_tensors
from freqdg.training.stepper import Stepper
from freqdg.training.world import World


def arguments(data, out, *extra, method="ffdi", steps=12):
    backbone = "famlp_digits" if method in ("famlp", "fact") else "digits_cnn"
    return [
        *("--data", str(data), "--out", str(out), "--method", method, "--backbone", backbone, "--steps", str(steps)),
        *("--batch-size", "8", "--device", "cpu", "--set", "evaluations=3", "precision=float32", "learning_rate=0.01"),
        *("--target", "real world", *extra),
    ]


def train(data, out, **settings):
    """From Python."""
    usual = {"method": "erm", "backbone": "digits_cnn", "steps": 6, "batch_size": 8, "evaluations": 2}
    usual |= {"device": "cpu", "precision": "float32", "learning_rate": 0.01}
    usual |= {} if "sources" in settings else {"target": "Real_World"}
    given = {key: value for key, value in (usual | settings).items() if value is not None}
    return freqdg.train(data=data, out=out, **given)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder) if "loss" in row]


def assert_identical(first, second):
    for name in {path.name for folder in (first, second) for path in folder.glob("*.safetensors")}:
        a, b = (read_tensors(folder / name)[0] for folder in (first, second))
        assert a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
    assert metrics(first) == metrics(second)
    spent = dict.fromkeys(("seconds", "images_per_second", "peak_memory_mib"))
    assert result(first) | spent == result(second) | spent


def interrupt_at(monkeypatch, step):
    real = Stepper.step

    def step_or_interrupt(self, i, batch):
        if i >= step:
            raise KeyboardInterrupt  # not SIGINT, which a background job ignores
        return real(self, i, batch)

    monkeypatch.setattr(Stepper, "step", step_or_interrupt)


def method_for(model=None, steps=10, **settings):
    """With two classes and two sources, and from no recipe."""
    settings = {"method": "ffdi", "backbone": "digits_cnn", "image_size": 32, "precision": "float32", **settings}
    config, task = (kind := find_method(settings["method"])).Settings(**settings), Task(("a", "b"), ("x", "y"), steps)
    config._method = kind
    return build_method(config, task, with_weights=False) if model is None else kind(model, config, task)


def stepper_for(**settings):
    return Stepper(method_for(**settings), World(torch.device("cpu")))


def batch(size=32):
    return Batch(torch.rand(2, 3, size, size), torch.tensor([1, 0]), torch.tensor([0, 1]))
