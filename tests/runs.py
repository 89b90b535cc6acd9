"""Helpers for tests that train."""

import json

import torch

from freqdg.training.run_folder import read_tensors


def arguments(data, out, *extra, method="ffdi", steps=12):
    backbone = "famlp_digits" if method in ("famlp", "fact") else "digits_cnn"
    return [
        *("--data", str(data), "--out", str(out), "--method", method, "--backbone", backbone, "--steps", str(steps)),
        *("--batch-size", "8", "--device", "cpu", "--set", "evaluations=3", "precision=float32", "learning_rate=0.01"),
        *("--target", "real world", *extra),
    ]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder) if "loss" in row]


def assert_identical(first, second):
    for name in ("model.safetensors", "state.safetensors"):
        a, b = (read_tensors(folder / name)[0] for folder in (first, second))
        assert a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
    assert metrics(first) == metrics(second)
    assert result(first) | {"seconds": 0} == result(second) | {"seconds": 0}
