"""`freqdg.train`, and data that comes as torch data sets."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import freqdg
from freqdg.cli import main
from freqdg.errors import UserError
from tests.datasets import CLASSES, DOMAINS
from tests.runs import arguments, assert_identical, losses, result, train


def test_it_gives_the_commands_run_and_leaves_the_callers_random_numbers_alone(data, tmp_path):
    state = torch.get_rng_state()
    with torch.no_grad():
        returned = train(data, tmp_path / "a", evaluations=3, drops=(0.8,), seed=np.int64(0))
    assert torch.equal(torch.get_rng_state(), state)
    assert returned | {"format_version": 2} == result(tmp_path / "a") | {"folder": str(tmp_path / "a")}
    assert train(data, tmp_path / "a", evaluations=3) == returned
    assert main(["train", *arguments(data, tmp_path / "b", method="erm", steps=6)]) == 0
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.array])
def test_data_sets_train_as_their_folders_do(data, tmp_path, transform, capsys):
    (
        train({name: ImageFolder(data / name, transform) for name in DOMAINS}, tmp_path / "sets"),
        train(data, tmp_path / "f"),
    )
    assert losses(tmp_path / "sets") == losses(tmp_path / "f")
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "sets"), "--data", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["domains"]["Art"]["trained_on"] == 27


def test_each_data_set_may_number_its_classes_its_own_way(data, tmp_path):
    sets = {name: ImageFolder(data / name) for name in DOMAINS}
    backwards = ImageFolder(data / "Real_World", target_transform=lambda label: 2 - label)
    backwards.classes = backwards.classes[::-1]
    sets["Real_World"] = ConcatDataset([Subset(backwards, range(10, 30)), Subset(sets["Real_World"], range(10))])
    assert train(sets, tmp_path, steps=30)["target_accuracy"] > 80
    assert freqdg.load_model(tmp_path).classes == list(CLASSES)


def test_a_subset_that_makes_its_own_items_is_read_through_them(data, tmp_path):
    class Merged(Subset):
        __getitems__ = None

        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, min(label, 1)

    train({name: Merged(ImageFolder(data / name), range(30)) for name in DOMAINS}, tmp_path, steps=1)
    assert freqdg.load_model(tmp_path).classes == ["0", "1"]


def test_other_images_are_another_run(tmp_path):
    def sets(seed):
        images = torch.rand(2, 12, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
        return {name: TensorDataset(x, torch.arange(12) % 2) for name, x in zip("ab", images, strict=True)}

    assert train(sets(0), tmp_path, target="a") == train(sets(0), tmp_path, target="a")
    with pytest.raises(UserError, match="the images' contents differ"):
        train(sets(1), tmp_path, target="a")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(torch.full((3, 8, 8), -1.5), 0)], r"data\['a'\]\[0\]: .*leave out any normalisation"),
        ([(torch.zeros(8, 8, 9), 0)], r"its image is \[8, 8, 9\]"),
        ([(torch.zeros(3, 8, 8), 0.5)], "its label is 0.5"),
        ([torch.zeros(3, 8, 8)], "must be a pair"),
        ([("cat.png", 0)], "its image is a str"),
        ([], "not empty"),
    ],
)
def test_a_faulty_data_set_is_named(tmp_path, dataset, message):
    with pytest.raises(UserError, match=message):
        train({"a": dataset}, tmp_path)


def test_a_data_set_that_augments_is_refused(data, tmp_path):
    with pytest.raises(UserError, match="changes from one reading to the next"):
        train({"a": ImageFolder(data / "Art", transforms.RandomCrop(8))}, tmp_path)
