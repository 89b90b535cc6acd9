import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freqdg.data import Split, open_dataset
from freqdg.data.names import find_name
from freqdg.errors import UserError
from tests.datasets import CLASSES, DOMAINS, counts, write_image, write_tree


def assert_clean(catalog, count=2):
    assert (catalog.domains, catalog.classes, catalog.counts()) == (DOMAINS, CLASSES, counts(count))


@pytest.mark.parametrize(
    "pattern",
    [
        "{domain}/{name}/{i}.png",
        "{domain}/{name}/photo {i}.JPG",
        "PACS/kfold/{domain}/{name}/{i}.png",
        "{domain}/images/{name}/{i}.png",
        "{domain}/{domain}/{name}/{i}.png",
        "{domain}/{split}/{name}/{i}.png",
        "digits/{domain}/{split}/{name}/{i}.png",
        "{split}/{domain}/{name}/{i}.png",
    ],
)
def test_folder_layouts(tmp_path, pattern):
    write_tree(tmp_path, pattern=pattern)
    catalog = open_dataset(tmp_path)
    assert_clean(catalog)
    assert sorted(set(catalog.split)) == ([Split.TRAIN, Split.VALIDATION] if "split" in pattern else [0])


def test_litter_is_ignored_and_reported(tmp_path):
    write_tree(tmp_path)
    strays = [
        "__MACOSX/Art/dog/._0.png",
        "Art/.ipynb_checkpoints/0.png",
        "Art/dog/._1.png",
        "cover.png",
        "Art/index.png",
        "figures/a.png",
    ]
    for path in strays:
        write_image(tmp_path / path)
    (tmp_path / "Art/New folder").mkdir()
    (tmp_path / "Art/dog/Thumbs.db").write_bytes(b"\0")
    (tmp_path / "README.txt").write_text("See cover.png for an example.\nVersion 2\n")
    (tmp_path / "imagelist.txt").write_text("Art/dog/0.png\nArt/dog/1.png\n")
    (tmp_path / "ImageInfo.csv").write_text("name,url\na,b\n")
    (tmp_path / "sketch/loop").symlink_to(tmp_path)
    catalog = open_dataset(tmp_path)
    assert_clean(catalog)
    assert len(catalog.ignored) == len(strays) + 6


def test_a_domain_that_lacks_a_class_shifts_no_label(tmp_path):
    write_tree(tmp_path)
    shutil.rmtree(tmp_path / "sketch/alarm clock")
    catalog = open_dataset(tmp_path)
    assert all(catalog.name(i).split("/")[1] == CLASSES[catalog.label[i]] for i in range(len(catalog)))


def test_classes_spelt_differently_are_one_and_subfolders_belong_to_their_class(tmp_path):
    write_tree(tmp_path)
    (tmp_path / "Art/alarm clock").rename(tmp_path / "Art/Alarm_Clock")
    (tmp_path / "Art/dog/more").mkdir()
    (tmp_path / "Art/dog/0.png").rename(tmp_path / "Art/dog/more/0.png")
    assert_clean(open_dataset(tmp_path))
    for domain, form in zip(DOMAINS, ("NFC", "NFD", "NFC"), strict=True):
        write_image(tmp_path / domain / unicodedata.normalize(form, "café") / "0.png")
    assert len(open_dataset(tmp_path).classes) == 4


def test_images_repeated_in_a_full_folder_count_once(tmp_path):
    write_tree(tmp_path, pattern="{domain}/{split}/{name}/{i}.png")
    write_tree(tmp_path, pattern="{domain}/full/{name}/{i}.png")
    assert_clean(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("source", "copy", "message"),
    [
        ("Art", "Art copy", "Art copy/ looks like a copy of Art/"),
        ("Art/dog", "Art/dog (1)", "looks like a copy of Art/dog/"),
        ("Art/dog", "Art/dog - Copy (2)", "looks like a copy"),
        ("Art/dog", "Art/Dog", "same name but for spelling"),
        ("Art/dog", "Art/thumbnails", "(?s)one domain only.*Art/thumbnails"),
    ],
)
def test_ambiguous_folders_are_named(tmp_path, source, copy, message):
    write_tree(tmp_path)
    shutil.copytree(tmp_path / source, tmp_path / copy)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_a_folder_of_data_sets_is_not_read_as_one(tmp_path):
    write_tree(tmp_path / "PACS"), write_tree(tmp_path / "VLCS")
    with pytest.raises(UserError, match="PACS/ should hold classes"):
        open_dataset(tmp_path)


def test_one_domain_alone_can_be_opened(tmp_path):
    write_tree(tmp_path)
    assert open_dataset(tmp_path / "sketch").counts() == {"sketch": counts()["sketch"]}


def test_targets_are_found_as_people_type_them():
    assert [find_name(name, DOMAINS, "domain") for name in ("real world", "RealWorld", "SKETCH")] == [1, 1, 2]
    with pytest.raises(UserError, match="no domain 'real'; choose from: Art, Real_World, sketch"):
        find_name("real", DOMAINS, "domain")


def write_lists(root, rows, line=lambda path, domain, label: f"{path} {label + 1}", encoding="utf-8", newline="\n"):
    (root / "splits").mkdir(exist_ok=True)
    for name in DOMAINS:
        for split, chosen in (("train", {1}), ("crossval", {0}), ("test", {0, 1})):
            lines = [line(path, domain, label) for path, domain, label, i in rows if domain == name and i in chosen]
            (root / f"splits/{name}_{split}_kfold.txt").write_bytes(newline.join([*lines, "", ""]).encode(encoding))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"line": lambda path, domain, label: f"{path} {label}"},
        {"line": lambda path, domain, label: f"{path} {label + (domain == 'Art')}"},
        {"line": lambda path, domain, label: f"/home/ann/data sets/kfold/{path}\t{label} "},
        {"line": lambda path, domain, label: f'"C:\\data\\{path.replace("/", chr(92)).upper()}",{label}'},
        {"line": lambda path, domain, label: f"{path.partition('/')[2]} {label}"},
        {"encoding": "utf-8-sig", "newline": "\r\n"},
        {"encoding": "utf-16", "newline": "\r\n"},
    ],
)
def test_split_lists(tmp_path, options):
    write_lists(tmp_path, write_tree(tmp_path / "images"), **options)
    catalog = open_dataset(tmp_path)
    assert_clean(catalog)
    for i in range(len(catalog)):
        assert catalog.split[i] == Split.TEST | (Split.VALIDATION if catalog.name(i).endswith("0.png") else Split.TRAIN)


def test_a_missing_listed_image_does_not_borrow_another_domains(tmp_path):
    write_lists(tmp_path, write_tree(tmp_path / "images"))
    (tmp_path / "images/Art/dog/0.png").unlink(), (tmp_path / "images/sketch/dog/0.png").unlink()
    with pytest.raises(UserError, match=r"line 2: Art/dog/0\.png was not found"):
        open_dataset(tmp_path)


def test_a_broken_line_is_named(tmp_path):
    write_lists(
        tmp_path, write_tree(tmp_path / "images"), lambda path, _, label: f"{path} {'' if label == 1 else label}"
    )
    with pytest.raises(UserError, match="line 2: expected an image's path and a label"):
        open_dataset(tmp_path)


def test_an_empty_list_is_named(tmp_path):
    write_lists(tmp_path, write_tree(tmp_path / "images"))
    (tmp_path / "splits/Art_train_kfold.txt").write_text("")
    with pytest.raises(UserError, match=r"Art_train_kfold\.txt is named as a split list, but is empty"):
        open_dataset(tmp_path)


def test_lists_of_flat_folders_use_their_numbers_unless_those_disagree(tmp_path):
    rows = write_tree(tmp_path / "images", pattern="{domain}/{name}{i}.png")
    write_lists(tmp_path, rows)
    assert open_dataset(tmp_path).counts() == {domain: {"1": 2, "2": 2, "3": 2} for domain in DOMAINS}
    write_lists(tmp_path, rows, lambda path, domain, label: f"{path} {label + (domain == 'Art')}")
    with pytest.raises(UserError, match=r"from 0 to 2 .* from 1 to 3"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("top", "separator", "encoding", "numbers"),
    [
        ("path,label,domain", ",", "utf-8", False),
        ("sep=;\r\nPath;Label;Domain", ";", "cp1252", False),
        ("My images\t\t\r\n\t\t\r\nFile name\tClass\tDomain", "\t", "utf-16", False),
        ("path, label, domain", ", ", "utf-8-sig", True),
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, top, separator, encoding, numbers):
    rows = write_tree(tmp_path, pattern="{domain}/{name}/é{i}.png")
    lines = [
        separator.join([path, f"{label}.0" if numbers else CLASSES[label], domain]) for path, domain, label, _ in rows
    ]
    (tmp_path / "data.csv").write_bytes("\r\n".join([top, *lines, 2 * separator]).encode(encoding))
    for path in (tmp_path, tmp_path / "data.csv"):
        assert open_dataset(path).layout == "manifest"
        assert_clean(open_dataset(path))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Art/dog/0.png,,Art,train", "line 2: the label is missing"),
        ("Art/dog/0.png,dog,Art,holdout", "line 2: the split is 'holdout'"),
        ("Art/dog/0.png,dog,Art,\nArt/dog/0.png,cat,Art,", "listed as Art / dog and as Art / cat"),
        ("Art/dog/0.png,dog,Art,train\nArt/dog/0.png,dog,Art,val", "both training and validation"),
        ('Art/dog/0.png,"dog\nmore",Art,', "line 2: the label .* holds a control character"),
        ("Art/dog/7.png,dog,Art,", "line 2: Art/dog/7.png was not found"),
    ],
)
def test_faulty_manifests_name_the_row(tmp_path, rows, message):
    write_tree(tmp_path)
    (tmp_path / "data.csv").write_text(f"path,label,domain,split\n{rows}\n")
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / "data.csv")


def test_parquet_as_the_hub_stores_it(tmp_path, monkeypatch):
    rows = write_tree(tmp_path / "source")
    images = [{"bytes": (tmp_path / "source" / row[0]).read_bytes(), "path": row[0]} for row in rows]
    table = pa.table({"image": images, "domain": [row[1] for row in rows], "label": [row[2] for row in rows]})
    features = {"info": {"features": {"label": {"names": CLASSES, "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    (shards := tmp_path / "snapshot/data").mkdir(parents=True)
    pq.write_table(table[:7], shards / "train-00000-of-00002.parquet", row_group_size=3)
    pq.write_table(table[7:], shards / "train-00001-of-00002.parquet")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"owner/pacs": shards.parent}[name])
    for data in (shards, "hf:owner/pacs"):
        assert_clean(catalog := open_dataset(data))
        assert [catalog.source.open(catalog.name(i)).read() for i in range(18)] == [image["bytes"] for image in images]
    pq.write_table(table.drop_columns("domain"), tmp_path / "bad.parquet")
    with pytest.raises(UserError, match="no 'domain' column"):
        open_dataset(tmp_path / "bad.parquet")


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    write_tree(tmp_path / "a"), write_tree(tmp_path / "b/unpacked")
    assert open_dataset(tmp_path / "a").fingerprint() == open_dataset(tmp_path / "b").fingerprint()
    (tmp_path / "a/Art/dog/0.png").unlink()
    assert open_dataset(tmp_path / "a").fingerprint() != open_dataset(tmp_path / "b").fingerprint()


@pytest.mark.parametrize(
    "pattern",
    [
        "{domain}/{split}_images/{name}/{i}.png",
        "{split}-set/{domain}/{name}/{i}.png",
        "nico/{split}/{domain}/{name}/{i}.png",
    ],
)
def test_a_split_folder_is_known_by_its_split_word_at_any_depth(tmp_path, pattern):
    write_tree(tmp_path, pattern=pattern)
    assert_clean(catalog := open_dataset(tmp_path))
    assert sorted(catalog.split) == [Split.TRAIN] * 9 + [Split.VALIDATION] * 9


def test_a_domain_may_have_a_split_word_in_its_name(tmp_path):
    write_tree(tmp_path, pattern="{domain}_train_station/{name}/{i}.png")
    assert open_dataset(tmp_path).domains == tuple(f"{domain}_train_station" for domain in DOMAINS)


@pytest.mark.parametrize("folder", ["{split}_images", "{split}"])
def test_splits_are_never_read_as_classes(tmp_path, folder):
    write_tree(tmp_path, pattern=f"{{domain}}/{folder}/00000{{i}}_{{name}}.png")
    with pytest.raises(UserError, match=r"(?s)named as splits.*Art/train"):
        open_dataset(tmp_path)


def test_an_image_in_both_train_and_val_is_refused(tmp_path):
    write_tree(tmp_path, pattern="{domain}/{split}/{name}/{i}.png")
    shutil.copy(tmp_path / "Art/train/dog/1.png", tmp_path / "Art/val/dog")
    with pytest.raises(UserError, match=r"Art/train/dog/1\.png and Art/val/dog/1\.png are one image"):
        open_dataset(tmp_path)
