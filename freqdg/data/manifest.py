"""Manifests: CSV, JSON or JSON Lines with the columns path, label, domain and, optionally, split."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from freqdg.data.catalog import Catalog, Entry, Files, build_catalog
from freqdg.data.labels import name_classes
from freqdg.data.locate import Locator
from freqdg.data.names import Split, listing, name_key, split_named, split_of_file
from freqdg.data.scan import Scan
from freqdg.data.tables import IMAGE_NAME, JSON_SUFFIXES, Lines, readings
from freqdg.errors import UserError

COLUMNS = {  # each with its other names, in order of preference
    "path": ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image", "paths"),
    "label": ("label", "class", "class_name", "category", "labels"),
    "domain": ("domain", "domains"),
    "split": ("split",),
}
_REQUIRED = ("path", "label", "domain")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_INTEGER = re.compile(r"(\d+)(?:[.,]0+)?")
_LINES_ABOVE_A_HEADER = 20

Row = tuple[int, str, str, str, Split]  # line, path, label, domain, split


class NoManifest(UserError):
    """A table lacks a required column. `close` says that it has the other two."""

    def __init__(self, path: Path, header: list[str], missing: list[str]) -> None:
        self.close = len(missing) == 1
        super().__init__(
            f"{path} has no {' or '.join(missing)} column; it has {', '.join(map(repr, header[:12])) or 'none'}. "
            f"Add it, or name it with --columns {missing[0]}=NAME"
        )


def _split(word: str) -> Split | None:
    return Split.NONE if word.casefold() in _NO_VALUE else split_named(word)


def _body(path: Path, lines: Lines, header: list[str]) -> list[tuple[int, list[str]]]:
    body = []
    for number, cells in lines:
        cells = [cell.strip("\0\x1a").strip() for cell in cells]
        if not any(cells) or list(map(name_key, cells)) == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        swallowed = any(IMAGE_NAME.search(line) for cell in cells for line in cell.splitlines()[1:])
        if swallowed and path.suffix.lower() not in JSON_SUFFIXES:
            raise UserError(f"{path}, line {number}: a quote is left open, so the rows below it became one cell")
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: more cells than the header has; quote any that holds the separator"
            )
        body.append((number, cells + [""] * (len(header) - len(cells))))
    if not body:
        raise UserError(f"{path} has a header but no images")
    return body


def _rows(path: Path, lines: Lines, header: list[str], columns: dict[str, int]) -> list[Row]:
    body, rows = _body(path, lines, header), []
    for index in set(range(len(header))) - set(columns.values()):  # splits are known by their words, under any name
        splits = {_split(word) for word in {cells[index] for _, cells in body}}
        if None not in splits and len(splits - {Split.NONE}) > 1:
            columns.setdefault("split", index)
    unit = "record" if path.suffix.lower() in JSON_SUFFIXES else "line"
    for number, cells in body:
        values, where = {name: cells[i] for name, i in columns.items()}, f"{path}, {unit} {number}"
        if empty := [name for name in _REQUIRED if values[name].casefold() in ("", "#n/a")]:
            raise UserError(f"{where}: the {empty[0]} is missing")
        if garbled := [name for name in ("label", "domain") if re.search(r"[\x00-\x1f]", values[name])]:
            value = values[garbled[0]]
            raise UserError(f"{where}: the {garbled[0]} {value!r} holds a control character, or several values")
        if (split := _split(word := values.get("split", ""))) is None:
            raise UserError(f"{where}: the split is {word!r}; it must be train, val, test or empty")
        rows.append((number, values["path"], values["label"], values["domain"], split))
    return rows


def parse_manifest(path: Path, named: Mapping[str, str]) -> list[Row]:
    """`named` are the user's own names for some columns. Raises `NoManifest` if no header near the top has them all."""
    wanted = COLUMNS | {column: (name_key(name),) for column, name in named.items()}
    required, closest = dict.fromkeys([*_REQUIRED, *named]), []
    for lines in readings(path):
        for line, cells in islice(lines, _LINES_ABOVE_A_HEADER):
            header = [name_key(cell) for cell in cells]
            present = {column: [header.index(n) for n in names if n in header] for column, names in wanted.items()}
            if missing := [column for column in required if not present[column]]:
                closest.append((len(missing), -len(cells), line, cells, missing))
                continue
            columns = {column: indices[0] for column, indices in present.items() if indices}
            if twice := [column for column, i in columns.items() if header.count(header[i]) > 1]:
                raise UserError(f"{path}, line {line}: there are two {twice[0]} columns")
            return _rows(path, lines, header, columns)
    raise NoManifest(path, *min(closest)[3:]) if closest else NoManifest(path, [], list(required))


def _numbered_classes(entries: list[Entry], manifests: dict[Path, list[Row]]) -> list[Entry]:
    numbers = {label: _INTEGER.fullmatch(label) for label in {entry.label for entry in entries}}
    whole = {label: str(int(match[1])) for label, match in numbers.items() if match}
    for path, rows in manifests.items() if whole else ():
        if odd := next((row for row in rows if row[2] not in whole and row[2].casefold() in _NO_VALUE), None):
            raise UserError(f"{path}, line {odd[0]}: the label is {odd[2]!r}, where the others are numbers")
    if len(whole) < len(numbers):
        return entries
    by_domain = defaultdict(list)
    for entry in entries:
        by_domain[entry.domain].append(entry._replace(label=whole[entry.label]))
    return name_classes(list(by_domain.values()))


def read_manifests(found: Scan, manifests: dict[Path, list[Row]]) -> Catalog:
    """Several are one data set if each is another split's, by its name or its folder's."""
    splits = {path: split_of_file(path) if len(manifests) > 1 else Split.NONE for path in manifests}
    if len(manifests) > 1 and len(set(splits.values()) - {Split.NONE}) < len(manifests):
        raise UserError(
            f"{found.root} has several manifests; name one as the data:{listing(list(map(str, manifests)))}"
        )
    locator, entries = Locator(found), []
    for path, rows in manifests.items():
        names = locator.locate(path, [(line, image, domain) for line, image, _, domain, _ in rows])
        entries += [Entry(name, row[3], row[2], row[4] or splits[path]) for name, row in zip(names, rows, strict=True)]
    unread = [
        f"{name}: not an image or the manifest" for name in found.other_files if found.root / name not in manifests
    ]
    ignored = found.ignored + unread + locator.unlisted()
    return build_catalog("manifest", Files(found.root), _numbered_classes(entries, manifests), ignored)
