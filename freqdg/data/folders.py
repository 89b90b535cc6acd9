"""`<domain>/<class>/image` trees, with or without a level of splits."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from freqdg.data.catalog import Catalog, Entry, Files, build_catalog
from freqdg.data.names import Split, listing, name_key, original_of, split_in, split_named
from freqdg.data.scan import Folder, Scan
from freqdg.errors import UserError


def _depth(folder: Folder) -> int:
    depths = folder.depths()
    return max(depths, key=lambda depth: (depths[depth], depth))


def _holds_splits(folder: Folder, may_hold_domains: bool = False) -> bool:
    """A class may be called `train`, but it holds images where a split holds folders."""
    deep = [child for child in folder.children if _depth(child) > 0]
    if not deep or 2 * len(deep) < len(folder.children):
        return False
    if any(split_named(child.name) is not None for child in deep):
        return True
    # Only a split word among others is weaker evidence: a domain may be called `train_station`.
    return all(split_in(child.name) for child in deep) and not (may_hold_domains and _depth(folder) == 2)


def _check_not_splits(classes: Sequence[Folder]) -> None:
    splits = {folder.path: split for folder in classes if (split := split_in(folder.name))}
    if len(set(splits.values())) > 1 and 2 * len(splits) > len(classes):
        raise UserError(
            "these are named as splits, but hold images where class folders should be. Sort the images into a folder "
            f"for each class, or give their labels in lists or a manifest:{listing(list(splits))}"
        )


def _check_distinct(folders: Sequence[Folder]) -> None:
    seen: dict[str, Folder] = {}
    for folder in folders:
        if (twin := seen.setdefault(name_key(folder.name), folder)) is not folder:
            raise UserError(f"{twin.path} and {folder.path} have the same name but for spelling; merge or rename them")
    for folder in folders:
        if original := seen.get(original_of(folder.name) or ""):
            raise UserError(f"{folder.path} looks like a copy of {original.path}; remove or rename it")


class _Reader:
    def __init__(self, found: Scan) -> None:
        self.ignored = found.ignored + [f"{path}: not an image" for path in found.other_files]

    def children(self, folder: Folder) -> list[Folder]:
        self.ignored += [f"{folder.path}{name}: not in a class folder" for name in folder.images]
        _check_distinct(folder.children)
        return folder.children

    def read(self, folder: Folder, domain: str | None, split: Split) -> Iterator[Entry]:
        """`domain` is None above the domains."""
        depth, name = _depth(folder), domain or folder.name
        children = self.children(folder)
        deep = [child for child in children if _depth(child) > 0]
        if depth > 1:
            self.ignored += [f"{child.path}: has no class folders" for child in children if _depth(child) == 0]
        if depth > 1 and _holds_splits(folder, may_hold_domains=domain is None):
            for child in deep:
                if (named := split_in(child.name)) is None:
                    raise UserError(f"{child.path} lies beside splits, but is not named train, val, crossval or test")
                yield from self.read(child, domain or (name if _depth(child) == 1 else None), named)
        elif depth <= 1:
            _check_not_splits(children)
            for child in children:
                yield from (Entry(path, name, child.name, split) for path in child.all_images())
        elif len(deep) == 1 and (domain or depth > 3 or (depth > 2 and not _holds_splits(deep[0], True))):  # a wrapper
            yield from self.read(deep[0], domain, split)
        elif domain is None:
            for child in deep:
                yield from self.read(child, child.name, split)
        else:
            raise UserError(
                f"{folder.path} should hold classes, but its images lie deeper. If it is a data set, name it as the "
                f"data. It holds:{listing([child.path for child in deep])}"
            )


def _without_repeats(root: Path, entries: list[Entry]) -> list[Entry]:
    """A `test` or `full` folder often repeats the training images. The target must not count them twice."""
    first: dict[tuple[str, str, str], Entry] = {}
    result = []
    for entry in sorted(entries, key=lambda entry: entry.split or 8):
        other = first.setdefault((entry.domain, entry.label, entry.name.rpartition("/")[2]), entry)
        if other.split != entry.split and filecmp.cmp(root / other.name, root / entry.name, shallow=False):
            if entry.split == Split.VALIDATION:
                raise UserError(f"{other.name} and {entry.name} are one image, for both training and validation")
            entry = entry._replace(name=other.name)
        result.append(entry)
    return result


def _check_shared_classes(entries: list[Entry]) -> None:
    domains_of, example = defaultdict(set), {}
    for (domain, label), path in {(entry.domain, entry.label): entry.name for entry in entries}.items():
        domains_of[name_key(label)].add(name_key(domain))
        example[name_key(label)] = path.rpartition("/")[0]
    lonely = sorted(example[label] for label, domains in domains_of.items() if len(domains) == 1)
    domains = len(set().union(*domains_of.values()))
    if lonely and (domains > 2 or (domains == 2 and len(lonely) == len(domains_of))):
        raise UserError(
            "each of these folders is in one domain only, so it may be a stray or a misspelt class. Rename or remove "
            f"it, or, if it is a class, describe the data in a manifest:{listing(lonely)}"
        )


def read_folders(found: Scan) -> Catalog:
    reader = _Reader(found)
    entries = list(reader.read(found.tree, None, Split.NONE))
    if not entries:
        raise UserError(f"{found.root} has no images in class folders; the layout is <domain>/<class>/<image>")
    _check_shared_classes(entries)
    return build_catalog("folders", Files(found.root), _without_repeats(found.root, entries), reader.ignored)
