"""Nothing here asserts a speed."""

import json

import pytest

from freqdg.benchmark import measure
from freqdg.cli import main
from freqdg.cli.benchmarks import NAMES


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    def in_turn(calls, *_):
        return {name: [(call(), 0.002 * (1 + index))[1]] for index, (name, call) in enumerate(calls.items())}

    monkeypatch.setattr(measure, "in_turn", in_turn)


@pytest.mark.parametrize("name", NAMES)
def test_every_op_is_checked_and_timed_at_the_given_shape(name, capsys):
    last = "80" if name == "convolution" else "70"  # its channels come in sixteens
    assert main(["bench", name, "--shape", "2", "3", "40", last, "--no-compile", "--json", "--device", "cpu"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert f"[2, 3, 40, {last}]" in row["case"] and row["errors"]["freqdg"][0] < 1e-4
    assert row["backend"] == ("" if name == "AmplitudeNoise" else "native")  # that one calls no op
    assert {"freqdg", "eager"} <= row["both"]["ms"].keys() == row["peak_mib"].keys()


def test_the_table_has_the_ratios(capsys):
    flags = (
        "--shape",
        "2",
        "10",
        "8",
        "--set",
        "dim=1",
        "modes=3",
        "--dtype",
        "bfloat16",
        "--no-compile",
        "--device",
        "cpu",
    )
    assert main(["bench", "spectral_filter", *flags]) == 0
    assert ["eager", "4.00", "4.00", "2.0x"] in [line.split()[:4] for line in capsys.readouterr().out.splitlines()]


def test_a_recipes_step_stands_beside_pytorchs_and_the_plain_backbones(capsys):
    assert main(["bench", "--recipe", "famlp-demo", "--set", "batch_size=2", "precision=float32", "--json"]) == 0
    rates = json.loads(capsys.readouterr().out)["images_per_second"]
    assert rates["freqdg"] == 1000 and {"torch.fft and torch.linalg.svd", "plain backbone"} < rates.keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name an op"),
        (["fft", "--shape", "2"], "there is no op 'fft'"),
        (["spectral_filter"], "--shape must give"),
        (["spectral_filter", "--shape", "8"], "cannot take [8]"),
        (["spectral_filter", "--shape", "8", "8", "--set", "rank=2"], "--set takes dim, gain, modes, shared"),
        (["bilinear_pool", "--shape", "2", "3", "4", "--dtype", "complex64"], "has dtype torch.complex64"),
    ],
)
def test_a_faulty_request_is_named(flags, message, capsys):
    assert main(["bench", *flags]) == 1 and message in capsys.readouterr().err
