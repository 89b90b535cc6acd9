"""Split lists as public data sets ship them."""

import pytest

from freqdg.data import Split, locate, open_dataset
from freqdg.errors import UserError
from tests.datasets import CLASSES, DOMAINS, counts, write_image, write_tree


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def write_lists(root, rows, name, line="{path} {label}", keep=lambda i: True):
    for domain in DOMAINS:
        lines = [
            line.format(path=path, label=label, end="/".join(path.split("/")[-2:]))
            for path, own, label, i in rows
            if own == domain and keep(i)
        ]
        write(root / name.format(domain=domain), lines)


@pytest.mark.parametrize(
    ("images", "name", "line"),
    [
        ("{domain}/{name}/{i}.png", "txt/{domain}_train_mini.txt", "{path} {label}"),
        ("{domain}/{name}/{i}.png", "txt/v2_{domain}_fold1.txt", "{end} {label}"),
        ("{domain}/images/{name}/{i}.png", "{domain}/label.txt", "{end} {label}"),
        ("{domain}/images/{name}/{i}.png", "{domain}/gt_final.txt", "{end} {label}"),
        ("{domain}/raw/{name}/{i}.png", "{domain}_train.txt", "{path} {label}"),
        ("set/{domain}/{name}/{i}.png", "lists/set_{domain}.txt", "{path} {label}"),
    ],
)
def test_a_domain_is_named_by_the_images_folders(tmp_path, images, name, line):
    write_lists(tmp_path, write_tree(tmp_path, pattern=images), name, line)
    assert open_dataset(tmp_path).counts() == counts()


def test_a_lists_leftover_words_name_no_domain(tmp_path):
    rows = write_tree(tmp_path / "images")
    for i, part in enumerate("ab"):
        write(tmp_path / f"train_part_{part}.txt", [f"{path} {label}" for path, _, label, j in rows if j == i])
    assert open_dataset(tmp_path).counts() == counts()


def test_one_list_of_flat_domain_folders(tmp_path):
    rows = write_tree(tmp_path, pattern="{domain}/{name}{i}.png")
    write(tmp_path / "train.txt", [f"{path} {label}" for path, _, label, _ in rows])
    assert open_dataset(tmp_path).counts() == {domain: dict.fromkeys("012", 2) for domain in DOMAINS}


def test_a_missing_image_borrows_no_namesake_when_paths_have_no_domain(tmp_path):
    rows = write_tree(tmp_path, pattern="{domain}/images/{name}/{i}.png")
    write_lists(tmp_path, rows, "{domain}/label.txt", "{end} {label}")
    (tmp_path / "Art/images/dog/0.png").unlink(), (tmp_path / "sketch/images/dog/0.png").unlink()
    with pytest.raises(UserError, match=r"dog/0\.png was not found"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("subset", ["splits_mini/{domain}_train.txt", "splits/{domain}_train_mini.txt"])
def test_the_user_chooses_between_a_set_of_lists_and_its_subset(tmp_path, subset):
    rows = write_tree(tmp_path)
    write_lists(tmp_path, rows, "splits/{domain}_train.txt")
    write_lists(tmp_path, rows, subset, keep=lambda i: i == 0)
    with pytest.raises(UserError, match=r"(?s)overlap.*--lists.*mini"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, lists=["splits/*_train.txt"]).counts() == counts(2)
    assert open_dataset(tmp_path, lists=[subset.format(domain="*").removesuffix("/*_train.txt")]).counts() == counts(1)
    with pytest.raises(UserError, match="no list of `path label` lines at 'nothing'"):
        open_dataset(tmp_path, lists=["nothing"])


def test_a_list_of_everything_may_stand_beside_the_domains_own(tmp_path):
    rows = write_tree(tmp_path)
    write_lists(tmp_path, rows, "{domain}.txt")
    write(tmp_path / "all.txt", [f"{path} {label}" for path, _, label, _ in rows])
    assert open_dataset(tmp_path).counts() == counts()


def test_lists_among_their_images_in_train_and_validation_are_two_domains(tmp_path):
    for folder in ("train", "validation"):
        write(tmp_path / folder / "image_list.txt", [f"{name}/0.png {label}" for label, name in enumerate(CLASSES)])
        for name in CLASSES:
            write_image(tmp_path / folder / name / "0.png")
    catalog = open_dataset(tmp_path)
    assert catalog.domains == ("train", "validation") and set(catalog.split) == {Split.TRAIN, Split.VALIDATION}


def test_work_on_foreign_paths_does_not_grow_with_the_number_of_namesakes(tmp_path, monkeypatch):
    paths, calls, parts = [f"{d}/class{c}/0.png" for d in "ab" for c in range(200)], [], locate._parts
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True), (tmp_path / path).touch()
    write(tmp_path / "train.txt", [f"/home/ann/{path} {i % 200}" for i, path in enumerate(paths)])
    monkeypatch.setattr(locate, "_parts", lambda path: calls.append(path) or parts(path))
    assert len(open_dataset(tmp_path)) == 400 and len(calls) <= 4 * 400
