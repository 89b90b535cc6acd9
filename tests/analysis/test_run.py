import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from freqdg.analysis import figures, filters
from freqdg.analysis.overlay import sweep_figures
from freqdg.analysis.run import run_figures
from freqdg.cli import main
from freqdg.models.gfnet import GFNet
from freqdg.nn import AdaptiveFourierFilter
from tests.runs import arguments, losses, method_for, metrics, result, train

COMMON = {"learning-curves", "confusion", "augmentations"}


@pytest.fixture(scope="module")
def ffdi(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ffdi")
    assert main(["train", *arguments(data, folder, steps=3)]) == 0
    return folder


def test_famlp_gets_its_filters_drawn(data, tmp_path):
    assert main(["train", *arguments(data, tmp_path, method="famlp", steps=3)]) == 0
    assert main(["analyze", str(tmp_path), "--images", "2"]) == 0
    assert {path.stem for path in (tmp_path / "analysis").iterdir()} == COMMON | {"masks", "spectra"}
    assert np.asarray(Image.open(tmp_path / "analysis/spectra.png")).std() > 10


def test_the_figures_hold_the_runs_own_numbers(ffdi):
    drawn = dict(run_figures(ffdi, None, 2, torch.device("cpu")))
    assert drawn.keys() == COMMON | {"reconstructions"}
    assert list(drawn["learning-curves"].axes[0].lines[0].get_ydata()) == losses(ffdi)
    shown = [int(text.get_text()) for text in drawn["confusion"].axes[0].texts]
    assert shown == np.ravel(result(ffdi)["target_confusion"]).tolist()
    assert "Real_World (target)" in [axes.get_title() for axes in drawn["reconstructions"].axes]


def test_an_unfinished_run_whose_data_has_moved(ffdi, data, tmp_path, capsys):
    run = shutil.copytree(ffdi, tmp_path / "run")
    (run / "result.json").unlink()
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes() + b'{"step": 4, "lo')
    (run / "config.json").write_text((run / "config.json").read_text().replace(data.name, "gone"))
    assert main(["analyze", str(run)]) == 1
    out, err = capsys.readouterr()
    assert "learning-curves.png" in out and "--data" in err and "gone" in err
    assert main(["analyze", str(run), "--data", str(data), "--out", str(tmp_path / "figures")]) == 0
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == COMMON - {"confusion"} | {"reconstructions"}


def test_a_folder_that_is_no_run_is_named_and_left_alone(tmp_path, capsys):
    assert main(["analyze", str(tmp_path)]) == 1
    assert "not a run folder" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_sweeps_methods_and_seeds_share_one_plot(data, tmp_path):
    for method, seed in (("erm", 0), ("erm", 1), ("ffdi", 0)):
        train(data, tmp_path / f"{method}{seed}", method=method, seed=seed, steps=2)
    ((_, figure),) = sweep_figures(tmp_path)
    assert [text.get_text().split()[0] for text in figure.legends[0].texts] == ["erm", "ffdi"]
    first, second, mean, ffdi, _ = (list(line.get_ydata()) for line in figure.axes[0].lines)
    assert [first, second] == [pytest.approx(losses(tmp_path / f"erm{seed}")) for seed in (0, 1)]
    assert mean == pytest.approx(np.add(first, second) / 2)
    assert ffdi[0] == metrics(tmp_path / "ffdi0")[0]["cross_entropy"]
    assert main(["analyze", str(tmp_path), "--format", "pdf"]) == 0
    assert b"/MediaBox [ 0 0 234 " in next(tmp_path.glob("analysis/*.pdf")).read_bytes()


@pytest.mark.filterwarnings("error:constrained_layout")
def test_every_figure_takes_the_columns_width_and_keeps_its_text(ffdi, tmp_path):
    assert main(["analyze", str(ffdi), "--format", "svg", "--width", "3", "--images", "2", "--out", str(tmp_path)]) == 0
    pages = [path.read_text() for path in tmp_path.iterdir()]
    assert len(pages) == 4 and all('width="216pt"' in page and "<text" in page for page in pages)


def test_the_distance_between_domains_is_in_decibels():
    rings = {"a": np.array([1.0, 1]), "b": np.array([10.0, 10]), "c": np.array([1.0, 10])}
    assert filters.domain_distance({"layer": {"after": rings}}, "after") == pytest.approx((20 + 2 * 200**0.5) / 3)


def test_a_wave_lands_in_its_ring():
    wave = torch.cos(2 * math.pi * 3 * torch.arange(8) / 8).expand(8, 8).reshape(1, 64, 1)
    # Two of the sixteen frequencies that round to three cycles, each with half of an amplitude of 8.
    assert filters.ring_amplitudes(wave)[0].tolist() == pytest.approx([0, 0, 0, 2 * 4 / 16, 0, 0, 0], abs=1e-6)


def test_spectra_keep_the_filter_and_the_enhancement_apart():
    layer, x = AdaptiveFourierFilter(16, 6, width=4, rank=2), torch.randn(20, 16, 6)
    with torch.no_grad():
        layer.weight *= 0.5
        layer.enhancement.up.normal_()
        expected = {"before": x, "LFF": x / 2, "LRE": layer(x) - x / 2, "after": layer(x)}
    (parts,) = filters.measure_spectra(torch.nn.Sequential(layer), {"a": x, "b": 3 * x}).values()
    for part, value in expected.items():
        assert parts[part]["a"] == pytest.approx(filters.ring_amplitudes(value).mean(0).numpy(), rel=1e-4)
        assert parts[part]["b"] == pytest.approx(3 * parts[part]["a"], rel=1e-4)
    assert filters.draw_spectra({"layer": parts}).axes[1].lines[0].get_ydata() == pytest.approx(-50, abs=1e-3)


def test_gfnets_own_filters_are_found():
    model = GFNet(2, 64, 8, depth=2)
    model.blocks[1].filter.weight.data *= 2
    spectra = filters.measure_spectra(model, {"a": torch.randn(2, 3, 64, 64)})
    assert list(spectra) == ["blocks.0", "blocks.1"] and "LRE" not in spectra["blocks.1"]
    assert spectra["blocks.1"]["after"]["a"] == pytest.approx(2 * spectra["blocks.1"]["before"]["a"], rel=1e-4)
    drawn = filters.draw_masks({name: layer.mask for name, layer in filters.find_layers(model).items()})
    assert [axes.images[0].get_array().mean() for axes in drawn.axes[:4]] == [0, 0, 1, 0]


def test_the_shown_bands_add_up_to_the_image():
    *_, (_, _, rows) = method_for().eval().pictures(images := torch.rand(2, 3, 32, 32))
    assert torch.allclose(rows["low-pass"] + rows["high-pass"] - 0.5, images, atol=1e-5)


def test_the_running_mean_starts_from_the_first_value():
    assert figures.running_mean([4, 2, 6, 10], 2).tolist() == [4, 3, 4, 8]
