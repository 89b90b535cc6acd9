"""Tables of any kind: CSV and JSON as rows of text, and whether one seems to describe the images."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from freqdg.data.names import name_key, split_named, words
from freqdg.data.scan import IMAGE_SUFFIXES, Scan
from freqdg.data.text import read_text
from freqdg.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
IMAGE_NAME = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_TELLING_NAMES = {"metadata", "manifest", "labels", "annotations"}

Lines = Iterator[tuple[int, list[str]]]  # each row with the number of its line, or of its record


def _csv_lines(path: Path, text: str, delimiter: str) -> Lines:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; is a quote left open?") from error


def _records(path: Path, text: str) -> list[Any]:
    """A list, one record a line, or an object that holds one list or a list for each split."""
    try:
        content = json.loads(text)
    except json.JSONDecodeError as whole:
        content = []
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            try:
                content += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                if IMAGE_NAME.search(text):
                    raise UserError(f"{path}, line {number if content else whole.lineno}: {error.msg}") from error
                return []
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    lists = {
        key: rows for key, rows in content.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if lists and all(split_named(key) is not None for key in lists):
        return [{"split": key, **row} if isinstance(row, dict) else row for key, rows in lists.items() for row in rows]
    return lists.popitem()[1] if len(lists) == 1 else [content]


def _json_lines(path: Path, text: str) -> Lines:
    def cell(value: Any) -> str:  # a line break makes a list or an object unfit to be a name
        return "" if value is None else f"{value}\n." if isinstance(value, (list, dict)) else str(value)

    records = [record if isinstance(record, dict) else {"": record} for record in _records(path, text)]
    header = list(dict.fromkeys(key for record in records for key in record))
    yield 0, header
    yield from ((number, [cell(record.get(key)) for key in header]) for number, record in enumerate(records, 1))


def readings(path: Path) -> Iterator[Lines]:
    """The table's rows, once for each way that it may be written."""
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        yield _json_lines(path, text)
    else:
        yield from (_csv_lines(path, text, delimiter) for delimiter in ",;\t|")


def seems_to_describe(path: Path, found: Scan, images: int) -> bool:
    """Whether a table that is no manifest may still know the images' classes or domains better than their folders."""
    if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt", ".lst"):
        return path.suffix.lower() in (".parquet", ".xlsx") and name_key(path.stem) in _TELLING_NAMES
    text = re.sub(r"https?://[^\s,;\"]+", "", read_text(path))
    lines, mentions = sum(bool(line.strip()) for line in text.splitlines()), len(IMAGE_NAME.findall(text))
    if not lines:  # as a failed export leaves it
        return path.suffix.lower() in TABLE_SUFFIXES
    if mentions < 2:  # it may number the images in some way of its own
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        return is_table and (
            images <= lines <= images + 1 or (name_key(path.stem) in _TELLING_NAMES and 2 * lines >= images)
        )
    if path.suffix.lower() not in JSON_SUFFIXES and 2 * mentions < lines:  # prose
        return False
    # A label is a word that some rows share and others lack, and that is not already a folder's.
    tokens = Counter(re.findall(r"""[^\s,;|:"'{}\[\]]+""", text))
    in_folders = {word for name in found.tree.folder_names() for word in words(name)}
    shared = [token for token, count in tokens.items() if 2 <= count < mentions]
    plain = [token for token in shared if not (re.search(r"[/\\]", token) or IMAGE_NAME.search(token))]
    return any(token.isdecimal() or not set(words(token)) <= in_folders for token in plain)
