"""Turning the numbers in lists and manifests into classes."""

from collections import defaultdict
from collections.abc import Sequence

from freqdg.data.catalog import Entry
from freqdg.data.names import name_key
from freqdg.errors import UserError


def _one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len({number for number, _ in pairs}) == len({folder for _, folder in pairs})


def _folder(entry: Entry) -> str:
    return entry.name.rpartition("/")[0].rpartition("/")[2]


def name_classes(groups: Sequence[Sequence[Entry]]) -> list[Entry]:
    """Each group (a list, say) numbers its classes consistently, from 0 or from 1 or with gaps.

    Where the numbers follow the images' folders, the folders name the classes, and no numbering can shift them.
    """
    groups = [group for group in groups if group]
    pairs = [
        {(label, name_key(folder)) for label, folder in {(e.label, _folder(e)) for e in group}} for group in groups
    ]
    entries = [entry for group in groups for entry in group]
    folders_of: dict[str, set[str]] = defaultdict(set)
    for group, group_pairs in zip(groups, pairs, strict=True):
        folders_of[name_key(group[0].domain)] |= {folder for _, folder in group_pairs}
    folders = list(folders_of.values())
    same_folders = len(folders) == 1 or all(any(a & b for b in folders if b is not a) for a in folders)
    if all(map(_one_to_one, pairs)) and any(len(p) > 1 for p in pairs) and same_folders:
        return [entry._replace(label=_folder(entry)) for entry in entries]

    ranges = {
        (min(numbers), max(numbers)): g
        for g, p in zip(groups, pairs, strict=True)
        if (numbers := [int(n) for n, _ in p])
    }
    for (low, high), group in ranges.items():
        if low == 0 and high > 0 and (shifted := ranges.get((1, high + 1))) and (0, high + 1) not in ranges:
            raise UserError(
                f"labels run from 0 to {high} where {group[0].name} is listed, and from 1 to {high + 1} where "
                f"{shifted[0].name} is; number them alike"
            )
    return entries
