"""Split lists: text files of `path label` lines, such as `photo_train_kfold.txt`."""

import re
from pathlib import Path

from freqdg.data.catalog import Catalog, Entry, Files, build_catalog
from freqdg.data.labels import name_classes
from freqdg.data.locate import Locator
from freqdg.data.names import Split, is_among, listing, original_of, split_in, split_of_file, words
from freqdg.data.scan import IMAGE_SUFFIXES, Scan
from freqdg.data.text import read_text
from freqdg.data.waiting import waiting
from freqdg.errors import UserError

_LINE = re.compile(r"""["']?(.+?)["']?[\s,;]+["']?(\d+)(?:\.0+)?["']?[\s,;]*""")
_FILLER = {"kfold", "list", "lists", "image", "images", "split", "splits", "label", "labels", "img", "imgs", "data"}
LIST_SUFFIXES = (".txt", ".lst")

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
    named_as_split = bool(split_of_file(path))
    if len(strays) > len(rows) and not (rows and named_as_split):
        return []
    if named_as_split and path.stat().st_size == 0:
        raise UserError(f"{path} is named as a split list, but is empty")
    if strays:
        raise UserError(f"{path}, line {strays[0][0]}: expected an image's path and a label, found {strays[0][1]!r}")
    return rows


def _telling(name: str) -> str:
    """What a name says beside its split: `mnist` for `mnist_train`, and nothing for `images`."""
    rest = [word for word in words(name) if word not in _FILLER and split_in(word) is None]
    return name if rest and split_in(name) is None else "_".join(rest)


def _folders_above_classes(names: list[str], labels: list[str]) -> list[tuple[str, ...]]:
    """Of each image, outermost first. Its own folder is a class's unless it holds several labels."""
    pairs = {(name.rpartition("/")[0], label) for name, label in zip(names, labels, strict=True)}
    folders = {folder for folder, _ in pairs}
    end = -1 if len(folders) == len(pairs) else None
    chains = {folder: tuple(filter(None, folder.split("/")))[:end] for folder in folders}
    return [chains[name.rpartition("/")[0]] for name in names]


def _domains(chains: dict[Path, list[tuple[str, ...]]], root: Scan) -> dict[Path, list[str]]:
    """The folder that a list is named after or lies in, or else each image's nearest folder with a telling name."""
    shared = {path: set.intersection(*map(set, set(rows))) for path, rows in chains.items()}
    everywhere, domains = set.intersection(*shared.values()), {}
    for path, rows in chains.items():
        own = [
            f for f in shared[path] - everywhere if _telling(f) and (is_among(f, path.stem) or f == path.parent.name)
        ]
        nearest = {chain: next(filter(None, map(_telling, reversed(chain))), "") for chain in set(rows)}
        named = _telling(max(sorted(own), key=len)) if own else ""
        domains[path] = [named or nearest[chain] for chain in rows]
    found = {domain for rows in domains.values() for domain in rows}
    if len(found) == 1:
        # The folders tell no images apart. Lists that lie among their own images do, as in `train/` and `validation/`.
        # So do the lists' names, but only if the images have no folder that could be a domain.
        beside = {path: path.parent.name * (path.parent.name in shared[path]) for path in chains}
        called = {path: "_".join(filter(_telling, words(original_of(path.stem) or path.stem))) for path in chains}
        for names in (beside, *[called] * (found == {""})):
            if all(names.values()) and len(set(names.values())) > 1:
                return {path: [names[path]] * len(rows) for path, rows in chains.items()}
    return {path: [domain or root.tree.name for domain in rows] for path, rows in domains.items()}


def _check_one_choice(located: dict[Path, list[str]]) -> None:
    """Two lists of one split that share only some images are alternatives, such as a set and its subset."""
    first_list: dict[tuple[Split, str], Path] = {}
    for path, names in located.items():
        split = split_of_file(path)
        for other in {first_list.setdefault((split, name), path) for name in names} - {path}:
            # A list of everything may stand beside each domain's own.
            if set(names) != set(located[other]) and not any(
                split_in(_last_word(p)) is Split.NONE for p in (path, other)
            ):
                raise UserError(
                    "these lists overlap, so they may be alternatives. Choose the ones to read with --lists, by their "
                    f"folder or a pattern:{listing([str(other), str(path)])}"
                )


def _last_word(path: Path) -> str:
    return [*words(path.stem)[-1:], ""][0]


def read_lists(found: Scan, lists: dict[Path, list[Row]]) -> Catalog:
    locator, located, chains = Locator(found), {}, {}
    for path, rows in waiting(lists.items(), desc="matching lists"):
        hint = path.stem if _telling(path.stem) else path.parent.name
        located[path] = locator.locate(path, [(line, image, hint) for line, image, _ in rows])
        chains[path] = _folders_above_classes(located[path], [label for *_, label in rows])
    _check_one_choice(located)
    groups = []
    for path, domains in _domains(chains, found).items():
        split, columns = split_of_file(path), zip(located[path], domains, lists[path], strict=True)
        groups.append([Entry(name, domain, row[2], split) for name, domain, row in columns])
    unused = [f"{name}: not an image or a list in use" for name in found.other_files if found.root / name not in lists]
    return build_catalog("lists", Files(found.root), name_classes(groups), found.ignored + unused + locator.unlisted())
