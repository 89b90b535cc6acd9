"""Manifests, and the tables that look like them."""

import json

import pytest

from freqdg.data import Split, open_dataset
from freqdg.data.text import read_text
from freqdg.errors import UserError
from tests.datasets import CLASSES, counts, write_tree


@pytest.fixture
def rows(tmp_path):
    """In folders that would be misread as classes."""
    written = write_tree(tmp_path, pattern="batch{i}/scans/{domain}-{name}.png")
    return [{"path": path, "label": CLASSES[label], "domain": domain} for path, domain, label, _ in written]


def as_csv(rows, header=None):
    return "\n".join([header or ",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows), ""])


def opened(folder, text, name="data.csv", **options):
    (folder / name).write_text(text, encoding="utf-8")
    return open_dataset(folder, **options)


def test_names_that_differ_in_a_sign_stay_distinct(tmp_path, rows):
    labels, domains = ["A+", "A", "A-", "B", "B-", "x²", "x2", "-1", "1"], ["ER", "ER-"]
    rows = [row | {"label": labels[i // 2], "domain": domains[i % 2]} for i, row in enumerate(rows)]
    assert opened(tmp_path, as_csv(rows)).counts() == {domain: dict.fromkeys(labels, 1) for domain in domains}


@pytest.mark.parametrize("pair", [("a", "A"), ("t-shirt", "t shirt")])
def test_two_spellings_in_one_domain_are_an_error(tmp_path, rows, pair):
    rows[0]["label"], rows[1]["label"] = pair
    with pytest.raises(UserError, match=r"Art has the labels .* one class or two"):
        opened(tmp_path, as_csv(rows))


@pytest.mark.parametrize("words", ["猫 狗", "é", "Ã©", "кот пёс", "고양이", "ß ü", "🐈"])
def test_valid_utf_8_is_always_utf_8(tmp_path, words):
    for count in (1, 7, 60, 500):
        text = "path,label,domain\n" + "".join(f"a/{i}.png,{word},d\n" for i in range(count) for word in words.split())
        (tmp_path / "text").write_text(text, encoding="utf-8")
        assert read_text(tmp_path / "text") == text


def test_bytes_in_no_known_encoding_are_refused(tmp_path):
    (tmp_path / "text").write_bytes("path,label\na.png,猫、犬\n".encode("shift_jis"))
    with pytest.raises(UserError, match="not text in UTF-8"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("quoted", [[3], [3, 9]])
def test_an_open_quote_loses_no_rows_in_silence(tmp_path, rows, quoted):
    rows = [row | {"note": '"5 inch' if i in quoted else "fine"} for i, row in enumerate(rows)]
    with pytest.raises(UserError, match="line 5: a quote is left open"):
        opened(tmp_path, as_csv(rows))


def test_a_note_may_span_lines(tmp_path, rows):
    assert opened(tmp_path, as_csv([row | {"note": '"one,\ntwo"'} for row in rows])).counts() == counts()


def test_a_plural_header_is_read(tmp_path, rows):
    assert opened(tmp_path, as_csv(rows, "path,labels,domain")).counts() == counts()


@pytest.mark.parametrize(
    ("header", "missing"), [("path,tumor,domain", "label"), ("scan,tumor,center", "path or label or domain")]
)
def test_a_table_with_other_headers_is_refused_until_its_columns_are_named(tmp_path, rows, header, missing):
    with pytest.raises(UserError, match=f"has no {missing} column.*--columns.*--layout folders"):
        opened(tmp_path, as_csv(rows, header))
    columns = dict(zip(("path", "label", "domain"), header.split(","), strict=True))
    assert open_dataset(tmp_path, columns=columns).counts() == counts()
    assert open_dataset(tmp_path, layout="folders").classes == ("scans",)
    with pytest.raises(UserError, match="has no label column"):
        open_dataset(tmp_path, columns=columns | {"label": "tumour"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", lambda rows: as_csv([{"x": i, "tumor": i % 2, "center": i % 3} for i in range(99)])),
        ("patches.csv", lambda rows: as_csv([{"x": i, "tumor": i % 2} for i in range(len(rows))])),
        ("export.csv", lambda rows: ""),
        ("truth.csv", lambda rows: as_csv(rows).partition("\n")[2]),
        ("truth.txt", lambda rows: "".join(f"{row['path']} {row['label']}\n" for row in rows)),
        ("truth.json", lambda rows: json.dumps({row["path"]: row["label"] for row in rows})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_seems_to_describe_the_images_is_never_ignored(tmp_path, rows, name, text):
    with pytest.raises(UserError, match=f"{name} (has no path|is not a manifest).*seems to describe"):
        opened(tmp_path, text(rows), name)


def test_tables_that_know_no_more_than_the_folders_are_listed_as_ignored(tmp_path):
    paths = [row[0] for row in write_tree(tmp_path)]
    (tmp_path / "imagelist.txt").write_text("".join(f"D:/My data/{path}\n" for path in paths))
    (tmp_path / "ImageInfo.csv").write_text("name,url\n" + "".join(f"{p},http://example.org/x.jpg\n" for p in paths))
    (tmp_path / "scores.csv").write_text("domain,accuracy\nArt,70\nsketch,70\n")
    (tmp_path / "info.json").write_text('{"version": 2, "classes": ["dog"]}')
    catalog = open_dataset(tmp_path)
    assert catalog.counts() == counts() and len(catalog.ignored) == 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.json", lambda rows: json.dumps(rows, indent=1)),
        ("data.json", lambda rows: json.dumps({"version": 1, "images": rows})),
        ("data.json", lambda rows: json.dumps({"train": rows[::2], "val": rows[1::2]})),
        ("data.jsonl", lambda rows: "\r".join(map(json.dumps, rows)).replace('"dog"', '"\uff44og"', 2)),
        ("data.jsonl", lambda rows: "".join(f"{json.dumps(row | {'boxes': [1]})}\r\n\r\n" for row in rows)),
    ],
)
def test_json_and_json_lines(tmp_path, rows, name, text):
    assert opened(tmp_path, text(rows), name).counts() == open_dataset(tmp_path / name).counts() == counts()


def test_a_broken_json_line_and_a_list_of_labels_are_named(tmp_path, rows):
    lines = list(map(json.dumps, rows))
    with pytest.raises(UserError, match=r"data\.jsonl, line 3"):
        opened(tmp_path, "\n".join([*lines[:2], lines[2][:-4], *lines[3:]]), "data.jsonl")
    with pytest.raises(UserError, match=r"record 1: the label .* several values"):
        opened(tmp_path, json.dumps([rows[0] | {"label": ["dog", "cat"]}]), "data.jsonl")


def test_splits_are_known_by_their_words_under_any_header(tmp_path, rows):
    catalog = opened(tmp_path, as_csv([row | {"fold": ("train", "test")[i % 2]} for i, row in enumerate(rows)]))
    assert sorted(catalog.split) == [Split.TRAIN] * 9 + [Split.TEST] * 9


def test_the_hubs_image_folder_is_one_data_set_with_two_splits(tmp_path):
    written = write_tree(tmp_path, pattern="{split}/{domain}-{name}.png")
    for split in ("train", "val"):
        rows = [
            {"file_name": path.partition("/")[2], "label": CLASSES[label], "domain": domain}
            for path, domain, label, _ in written
            if path.startswith(split)
        ]
        (tmp_path / split / "metadata.csv").write_text(as_csv(rows))
    catalog = open_dataset(tmp_path)
    assert catalog.counts() == counts()
    assert all((catalog.split[i] == Split.TRAIN) == catalog.name(i).startswith("train/") for i in range(18))
    (tmp_path / "val/metadata.csv").write_text(as_csv(rows, "file_name,lable,domain"))
    with pytest.raises(UserError, match=r"val/metadata\.csv has no label column"):
        open_dataset(tmp_path)


def test_manifests_that_are_not_splits_are_not_merged(tmp_path, rows):
    (tmp_path / "old.csv").write_text(as_csv(rows))
    with pytest.raises(UserError, match="several manifests"):
        opened(tmp_path, as_csv(rows))
