"""The benchmark's own machinery. Nothing here asserts a speed."""

import sys
from functools import partial

import pytest
import torch

from bench import cases, document, fresh
from freqdg.benchmark import ops, steps, transforms
from freqdg.benchmark.measure import peak_mib, tensor_peak_mib
from freqdg.benchmark.peers import ArrayEigh
from freqdg.errors import BackendError
from freqdg.nn import AdaptiveFourierFilter
from freqdg.ops.native import spectral_filter
from freqdg.ops.record import OPS
from tests import oracles

CPU = torch.device("cpu")
linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is gauged through /proc")


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    monkeypatch.setattr(ops, "percentiles", lambda calls, *_: {name: [1.0] * 3 for name in calls})


@linux
@pytest.mark.parametrize(
    "case",
    [
        cases.images(2, 9),
        cases.filter_on(2, 6, 8, dim=1),
        cases.filter_on(2, 3, 4, 5, dim=(1, 2, 3)),
        cases.projection(2, 8),
        cases.layer(2, 70, 40, 1),
        cases.classify(2, 8),
    ],
    ids=str,
)
def test_every_peer_computes_the_same_thing(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    row = ops.measure_case(case, CPU, thorough=True)
    assert row["backend"] == "native" and not row["excluded"]
    assert row["errors"].keys() == row["both"]["ms"].keys() == row["peak_mib"].keys() and len(row["errors"]) >= 4
    assert max(map(max, row["errors"].values())) < 1e-3
    assert row["both"]["operations"] > row["forward"]["operations"] > 0


@pytest.mark.parametrize("name", transforms.TRANSFORMS)
def test_a_transforms_peer_makes_the_same_draws(name):
    row = transforms.measure_transform(name, CPU, (3, 1, 64, 64), thorough=False)
    assert row["backend"] == "native" and row["errors"]["eager"][0] < (0.1 if name == "FrequencyNoise" else 1e-5)


@pytest.mark.parametrize("band", [0, 1])
def test_either_wrong_band_of_a_split_stops_the_run(monkeypatch, band):
    right = transforms.frequency_split

    def wrong(images, radius):
        bands = list(right(images, radius))
        if images.dtype == torch.float32:  # the expected values are float64
            bands[band] = bands[band] * 1.001
        return tuple(bands)

    monkeypatch.setattr(transforms, "frequency_split", wrong)
    with pytest.raises(BackendError, match="is wrong"):
        transforms.measure_transform("frequency_split", CPU, (3, 1, 64, 64), thorough=False)


def test_fresh_shapes_follow_their_seed_and_every_kind_is_right(monkeypatch):
    monkeypatch.setattr(fresh, "_MOST_ELEMENTS", 1 << 16)
    first, again, other = ([job(CPU) for _, job in fresh.fresh_jobs(seed, 1)] for seed in (5, 5, 6))
    labels = [[row["case"] for row in rows] for rows in (first, again, other)]
    assert labels[0] == labels[1] != labels[2] and len(first) == len(fresh.KINDS)
    assert all(row["backend"] == "native" and not row["excluded"] for row in first + other)


def test_a_module_is_timed_on_rotating_inputs_with_its_own_parameters(monkeypatch):
    monkeypatch.setattr(ops, "_rotation", lambda inputs, grad: [(list(map(ops._copy, inputs)), grad)])
    monkeypatch.setattr(
        ops, "percentiles", lambda calls, *_: {name: call() or [1.0] * 3 for name, call in calls.items()}
    )
    assert fresh.measure_module(cases.classify(2, 8), False, CPU)["both"]["ms"].keys() == {"freqdg", "eager"}


def test_the_literal_famlp_peer_is_the_same_layer(ran):
    layer, x = AdaptiveFourierFilter(12, 10, width=4, rank=2), torch.randn(2, 13, 10)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.normal_()
        expected, calls = layer(x, 1), len(ran)
        steps.with_literal_filters(layer)
        assert oracles.error(layer(x, 1), expected) < 1e-4 and len(ran) == calls


def test_the_array_eigensolver_peer_has_the_right_gradient():
    peer = partial(OPS["low_rank_project"].plain, eigh=ArrayEigh.apply)
    x = oracles.with_gap(2, 9, 5, 2, torch.complex64)
    oracles.assert_matches(peer, oracles.low_rank_project, [x], tolerances=oracles.PROJECTION_TOLERANCES, rank=2)


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(spectral_filter, "forward", lambda x, mask: x.clone())
    with pytest.raises(BackendError, match="freqdg is wrong"):
        ops.measure_case(cases.grid(2, 8), CPU, thorough=False)


@linux
@pytest.mark.parametrize("gauge", [peak_mib, tensor_peak_mib])
def test_the_memory_gauges_see_a_temporary(gauge):
    assert 190 < gauge(lambda: torch.ones(50 << 20).sum(), CPU) < 215


def test_the_page_is_what_the_records_give(tmp_path, monkeypatch):
    committed = document.PAGE.read_text()
    monkeypatch.setattr(document, "PAGE", tmp_path / "performance.md")
    document.PAGE.write_text(committed.partition(document.MARKER)[0])
    document.write_page()
    assert document.PAGE.read_text() == committed
