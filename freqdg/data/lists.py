"""Split lists: text files of `path label` lines, such as `photo_train_kfold.txt`."""

import re
from pathlib import Path

from tqdm import tqdm

from freqdg.data.catalog import Catalog, Entry, Files, build_catalog
from freqdg.data.labels import name_classes
from freqdg.data.locate import Locator
from freqdg.data.names import Split, name_key, original_of, split_named
from freqdg.data.scan import IMAGE_SUFFIXES, Scan
from freqdg.data.text import read_text
from freqdg.errors import UserError

_LINE = re.compile(r"""["']?(.+?)["']?[\s,;]+["']?(\d+)(?:\.0+)?["']?[\s,;]*""")
_FILLER = {"kfold", "list", "lists", "image", "images", "split", "splits", "labels"}

Row = tuple[int, str, str]  # line, path, label


def parse_list(path: Path) -> list[Row]:
    """The rows, or none if this is some other text."""
    rows, strays = [], []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip().strip("\x1a")
        match = _LINE.fullmatch(line)
        if line.startswith("#") or not line.strip(",; \t"):
            continue
        if match and match[1].lower().endswith(IMAGE_SUFFIXES):
            rows.append((number, match[1], str(int(match[2]))))
        elif rows or any(suffix in line.lower() for suffix in IMAGE_SUFFIXES):  # anything else above is a heading
            strays.append((number, line))
    named_as_split = bool(_describe(path)[1])
    if len(strays) > len(rows) and not (rows and named_as_split):
        return []
    if named_as_split and path.stat().st_size == 0:
        raise UserError(f"{path} is named as a split list, but is empty")
    if strays:
        raise UserError(f"{path}, line {strays[0][0]}: expected an image's path and a label, found {strays[0][1]!r}")
    return rows


def _describe(path: Path) -> tuple[str, Split]:
    """What a list's name says: the words that may be its domain, and its split."""
    words = (original_of(path.stem) or name_key(path.stem)).replace(".", "_").split("_")
    splits = [split for split in map(split_named, [path.parent.name, *words]) if split is not None]
    domain = "_".join(word for word in words if split_named(word) is None and word not in _FILLER)
    return domain, splits[-1] if splits else Split.NONE


def _domains(path: Path, hint: str, names: list[str], root_name: str) -> list[str]:
    """The folder that the list is named after, or else each image's grandparent, or else the list's name."""
    folders = {name.rpartition("/")[0] for name in names}
    chains = {f: [root_name, *(part for part in f.split("/") if part)] for f in folders}
    for wanted in (hint, name_key(path.parent.name) if not hint else ""):
        named = {next((p for p in chain[1:] if name_key(p) == wanted), None) for chain in chains.values()}
        if len(named) == 1 and (domain := named.pop()):
            return [domain] * len(names)
    above = {
        f: next((p for p in reversed(chain[:-1]) if split_named(p) is None), root_name) for f, chain in chains.items()
    }
    if hint and len(set(above.values())) == 1 and not name_key(next(iter(above.values()))).startswith(hint):
        return [hint] * len(names)
    return [above[name.rpartition("/")[0]] for name in names]


def read_lists(found: Scan, lists: dict[Path, list[Row]]) -> Catalog:
    locator, groups = Locator(found), []
    for path, rows in tqdm(lists.items(), desc="matching lists", delay=1, leave=False):
        hint, split = _describe(path)
        names = locator.locate(path, [(line, image, hint or path.parent.name) for line, image, _ in rows])
        domains = _domains(path, hint, names, found.tree.name)
        groups.append(
            [Entry(name, domain, row[2], split) for name, domain, row in zip(names, domains, rows, strict=True)]
        )
    unused = [f"{name}: not an image or a list" for name in found.other_files if found.root / name not in lists]
    return build_catalog("lists", Files(found.root), name_classes(groups), found.ignored + unused + locator.unlisted())
