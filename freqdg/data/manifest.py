"""A CSV manifest with the columns path, label, domain and, optionally, split."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from freqdg.data.catalog import Catalog, Entry, Files, build_catalog
from freqdg.data.labels import name_classes
from freqdg.data.locate import Locator
from freqdg.data.names import Split, name_key, split_named
from freqdg.data.scan import Scan
from freqdg.data.text import read_text
from freqdg.errors import UserError

_COLUMNS = {  # each with its other names, in order of preference
    "path": ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
    "label": ("label", "class", "class_name", "category"),
    "domain": ("domain",),
    "split": ("split",),
}
_REQUIRED = ("path", "label", "domain")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_INTEGER = re.compile(r"(\d+)(?:[.,]0+)?")

Row = tuple[int, str, str, str, Split]  # line, path, label, domain, split


def _rows(path: Path, reader: Iterator[list[str]], header: list[str], columns: dict[str, int], line: int) -> list[Row]:
    rows = []
    for number, cells in enumerate(reader, line + 1):
        cells = [cell.strip("\0\x1a").strip() for cell in cells]
        if not any(cells) or list(map(name_key, cells)) == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: more cells than the header has; quote any that holds the separator"
            )
        values = {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
        if empty := [name for name in _REQUIRED if values[name].casefold() in ("", "#n/a")]:
            raise UserError(f"{path}, line {number}: the {empty[0]} is missing")
        if garbled := [name for name in ("label", "domain") if re.search(r"[\x00-\x1f]", values[name])]:
            raise UserError(f"{path}, line {number}: the {garbled[0]} {values[garbled[0]]!r} holds a control character")
        word = values.get("split", "")
        if (split := Split.NONE if word.casefold() in _NO_VALUE else split_named(word)) is None:
            raise UserError(f"{path}, line {number}: the split is {word!r}; it must be train, val, test or empty")
        rows.append((number, values["path"], values["label"], values["domain"], split))
    if not rows:
        raise UserError(f"{path} has a header but no images")
    return rows


def parse_manifest(path: Path) -> list[Row]:
    """The rows, or none if no header near the top has the required columns."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for line, cells in zip(range(1, 21), reader, strict=False):
                header = [name_key(cell) for cell in cells]
                present = {name: [header.index(n) for n in names if n in header] for name, names in _COLUMNS.items()}
                if all(present[name] for name in _REQUIRED):
                    columns = {name: indices[0] for name, indices in present.items() if indices}
                    if twice := [name for name, i in columns.items() if header.count(header[i]) > 1]:
                        raise UserError(f"{path}, line {line}: there are two {twice[0]} columns")
                    return _rows(path, reader, header, columns, line)
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from error
    return []


def read_manifest(found: Scan, path: Path, rows: list[Row]) -> Catalog:
    locator = Locator(found)
    names = locator.locate(path, [(line, image, domain) for line, image, _, domain, _ in rows])
    entries = [Entry(name, row[3], row[2], row[4]) for name, row in zip(names, rows, strict=True)]
    numbers = {label: _INTEGER.fullmatch(label) for label in {entry.label for entry in entries}}
    if whole := {label: str(int(match[1])) for label, match in numbers.items() if match}:
        if odd := next((row for row in rows if row[2] not in whole and row[2].casefold() in _NO_VALUE), None):
            raise UserError(f"{path}, line {odd[0]}: the label is {odd[2]!r}, where the others are numbers")
        if len(whole) == len(numbers):
            by_domain = defaultdict(list)
            for entry in entries:
                by_domain[entry.domain].append(entry._replace(label=whole[entry.label]))
            entries = name_classes(list(by_domain.values()))
    return build_catalog("manifest", Files(found.root), entries, found.ignored + locator.unlisted())
