"""Named sources, no target, and fine-tuning."""

import shutil

import pytest
import torch

import freqdg
from freqdg.analysis.report import build_tables
from freqdg.cli import main
from freqdg.errors import UserError
from freqdg.training.methods import Method
from tests.datasets import DOMAINS, write_image
from tests.runs import train

STILL = {"learning_rate": 0.0, "rates": {"classifier": 0.0}, "steps": 1, "method": None, "backbone": None}


def means(folder, metric="accuracy"):
    (table,) = build_tables([folder], metric)
    return table.columns, {label: [c.mean if c.planned else "-" for c in row] for label, row in table.rows.items()}


def test_every_other_domain_is_a_target_of_its_own(data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    for index, path in enumerate(sorted((other / "Art").rglob("*.png"))):
        write_image(path, label=0) if index % 2 else path.unlink()
    found = train(other, tmp_path / "runs/one", sources="SKETCH", steps=30)
    art, real = (found["targets"][name] for name in ("Art", "Real_World"))
    assert (art["images"], art["accuracy"], real["images"]) == (15, pytest.approx(100 / 3), 30) and real[
        "accuracy"
    ] > 80
    assert found["target_accuracy"] == (art["accuracy"] + real["accuracy"]) / 2 and list(found["sources"]) == ["sketch"]
    left_out = train(other, tmp_path / "runs/two", target="sketch", steps=30)["target_accuracy"]
    assert means(tmp_path / "runs") == (
        [*DOMAINS, "mean"],
        {
            "erm": ["-", "-", left_out, left_out],
            "erm sources=sketch": [art["accuracy"], real["accuracy"], "-", found["target_accuracy"]],
        },
    )


def test_all_sources_but_one_is_leaving_that_one_out(data, tmp_path):
    assert train(data, tmp_path, sources=["sketch", "art"]) == train(data, tmp_path, target="Real_World")


def test_with_every_domain_a_source_there_is_no_target(data, tmp_path):
    found = train(data, tmp_path, sources=DOMAINS)
    assert (found["targets"], found["target_accuracy"], tuple(found["sources"])) == ({}, None, DOMAINS)
    assert list(means(tmp_path, "validation_accuracy")[1].values()) == [[found["validation_accuracy"]]]
    assert list(means(tmp_path)[1].values()) == [["-"]] and main(["analyze", str(tmp_path), "--images", "1"]) == 0


def test_a_source_cannot_be_the_target(data, tmp_path):
    with pytest.raises(UserError, match="Art is both a source and the target"):
        train(data, tmp_path, sources=["Art"], target="art")


def test_a_method_sees_each_images_place_among_the_sources(data, tmp_path):
    pairs = set()

    class Watcher(Method):
        def views(self, batch, progress):
            for image, domain in zip(batch.images, batch.domains, strict=True):
                pairs.add((bool(image.max() == 0), self.task.sources[domain]))
            return super().views(batch, progress)

    sets = {name: [(torch.rand(3, 8, 8) * (name != "c"), i % 2) for i in range(10)] for name in "abc"}
    train(sets, tmp_path, method=Watcher, target="a")
    assert pairs == {(False, "b"), (True, "c")}


@pytest.fixture(scope="module", params=[("ffdi", "digits_cnn"), ("famlp", "famlp_digits")], ids=lambda pair: pair[0])
def origin(request, data, tmp_path_factory):
    train(
        data, folder := tmp_path_factory.mktemp("origin"), method=request.param[0], backbone=request.param[1], steps=3
    )
    return folder


def differing(first, second):
    old, new = (dict(freqdg.load_model(folder).named_parameters()) for folder in (first, second))
    return {name.partition(".")[0] for name, x in old.items() if not torch.equal(x, new[name])}


@pytest.mark.parametrize("method", [None, "erm"])
def test_fine_tuning_starts_from_the_whole_model_and_names_a_target_that_it_has_seen(
    origin, data, tmp_path, capsys, method
):
    train(data, tmp_path, **STILL | {"init_from": origin, "method": method, "target": "Art"})
    assert differing(origin, tmp_path) == set() and "trained on 27 of the target images" in capsys.readouterr().out


def test_an_origin_with_no_record_of_its_images_is_not_taken_to_have_seen_none(origin, data, tmp_path, capsys):
    train(data, tmp_path / "run", **STILL, init_from=shutil.copy(origin / "model.safetensors", tmp_path))
    assert "no record of the images" in capsys.readouterr().out and not (tmp_path / "run/seen.safetensors").exists()


def test_other_classes_get_a_new_head_even_if_there_are_as_many(origin, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    for name in DOMAINS:
        (other / name / "dog").rename(other / name / "wolf")
    train(other, tmp_path / "run", **STILL, init_from=origin)
    assert differing(origin, tmp_path / "run") in ({"head"}, {"classifier"})


@pytest.mark.parametrize("settings", [{"backbone": "resnet18"}, {"lre_width": 16, "high": False}])
def test_settings_that_would_lose_part_of_the_model_are_refused(origin, data, tmp_path, settings):
    with pytest.raises(UserError, match="would lose its"):
        train(data, tmp_path, **STILL | settings, init_from=origin)
