import shutil
from itertools import islice

import numpy as np
import pytest

from freqdg.data import Split, open_dataset
from freqdg.data.catalog import Entry, build_catalog
from freqdg.data.splits import divide, training_batches
from freqdg.errors import UserError
from tests.datasets import write_tree


def leave_one_out(data, target, seed):
    return divide(data, [i for i in range(len(data.domains)) if i != target], [target], seed)


def catalog(split=lambda i: Split.NONE):
    sizes = {"x": 100, "y": 20}
    entries = [Entry(f"{d}/{c}/{i}", d, c, split(i)) for d in "abc" for c, size in sizes.items() for i in range(size)]
    return build_catalog("test", None, entries)


def test_without_splits_sources_get_a_seeded_stratified_nine_to_one():
    data = catalog()
    first, again, other = (leave_one_out(data, 1, seed) for seed in (0, 0, 1))
    assert np.bincount(data.label[first.validation]).tolist() == [20, 4]
    assert sorted(first.all()) == list(range(360)) and set(data.domain[first.target]) == {1}
    assert np.array_equal(first.validation, again.validation) and not np.array_equal(first.validation, other.validation)


def test_a_data_sets_own_split_is_used_and_the_whole_target_scored():
    data = catalog(lambda i: (Split.TRAIN, Split.TRAIN, Split.VALIDATION, Split.TEST)[i % 4])
    parts = leave_one_out(data, 0, 0)
    assert set(data.split[np.concatenate(parts.train)]) == {Split.TRAIN}
    assert set(data.split[parts.validation]) == {Split.VALIDATION}
    assert (len(parts.target), len(parts.validation)) == (120, 60)


def test_batches_balance_the_pools_cover_each_and_start_anywhere():
    pools = [np.arange(6), np.arange(10, 14), np.arange(20, 29)]
    batches = np.stack(list(islice(training_batches(pools, 4, 0, 0), 9)))
    assert np.bincount(batches.ravel() // 10).tolist() == [12, 12, 12]
    assert np.bincount(batches[batches < 10]).tolist() == [2] * 6
    for start in range(9):
        assert np.array_equal(next(training_batches(pools, 4, 0, start)), batches[start])


def test_a_source_that_is_all_for_testing_is_not_trained_on():
    entries = [
        Entry(f"{d}{i}", d, "xy"[i % 2], Split.TEST if d == "b" else Split.NONE) for d in "abc" for i in range(20)
    ]
    data = build_catalog("test", None, entries)
    parts = leave_one_out(data, 0, 0)
    assert set(data.domain[np.concatenate([*parts.train, parts.validation])]) == {2} and "b, whose" in parts.notes[0]
    with pytest.raises(UserError, match="nothing to train on: the sources are b, c"):
        leave_one_out(catalog(lambda i: Split.TEST), 0, 0)


def test_a_renamed_copy_of_a_validation_image_is_not_trained_on(tmp_path):
    write_tree(tmp_path, pattern="{domain}/{split}/{name}/{i}.png")
    shutil.copy(tmp_path / "sketch/val/dog/0.png", tmp_path / "sketch/train/dog/copy.png")
    data = open_dataset(tmp_path)
    parts = leave_one_out(data, 0, 0).without_copies(data)
    assert list(map(len, parts.train)) == [3, 3] and "sketch/train/dog/copy.png" in parts.notes[0]
