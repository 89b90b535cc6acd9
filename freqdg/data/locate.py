"""Finding listed images on this machine, whoever's machine the list was written on."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from freqdg.data.names import is_among, listing, name_key, split_in
from freqdg.data.scan import Scan
from freqdg.data.waiting import waiting
from freqdg.errors import UserError

_IDENTIFYING_PARTS = 3  # <domain>/<class>/<image>

Match = tuple[int, list[str]]  # how many identifying parts of a path are missed, and by which images


def _parts(path: str) -> list[str]:
    """From the file name upwards, compared as Windows and macOS compare them."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return [part for part in reversed(parts) if part not in ("", ".", "..")]


def _keys(path: str) -> tuple[str, ...]:
    """A folder's name may also differ in its separators."""
    name, *folders = _parts(path) or [""]
    return name, *map(name_key, folders)


def _is_named(name: str, hint: str) -> bool:
    """Whether one of an image's folders is among the hint's words."""
    folders = _keys(name)[1:]
    return any(is_among(folder, hint) and (split_in(folder) is None or folder == name_key(hint)) for folder in folders)


def _narrowed(matches: list[Match], hints: list[str], fits: Callable[[str, str], bool]) -> list[Match]:
    """A hint that tells namesakes apart in one row holds for all its rows, so that none borrows another domain's."""
    telling: set[str] = set()
    for (_, names), hint in zip(matches, hints, strict=True):
        if hint not in telling and len(names) > 1 and 0 < sum(fits(name, hint) for name in names) < len(names):
            telling.add(hint)
    return [
        (missed, [name for name in names if fits(name, hint)] if hint in telling else names)
        for (missed, names), hint in zip(matches, hints, strict=True)
    ]


class Locator:
    def __init__(self, found: Scan) -> None:
        self.root, self.base = found.root, os.path.abspath(found.root)  # noqa: PTH100
        self.on_disk = set(found.tree.all_images())
        self.used: set[str] = set()

    @cached_property
    def by_ending(self) -> dict[tuple[str, ...], list[str]]:
        """The images under each ending of their paths, down to the root's own name."""
        index = defaultdict(list)
        for path in sorted(self.on_disk):
            keys = _keys(f"{Path(self.base).name}/{path}")
            for length in range(1, len(keys) + 1):
                index[keys[:length]].append(path)
        return index

    def _direct(self, path: str, folder: str) -> str | None:
        """The path as written: from the list's folder, from the root, or absolute."""
        path = path.replace("\\", "/")
        for name in (os.path.normpath(f"{folder}/{path}" if folder else path), os.path.normpath(path)):
            name = name.removeprefix(f"{self.base}/")
            if name in self.on_disk:
                return name
        return None

    def _by_ending(self, path: str) -> tuple[int, list[str]]:
        """The images that share the longest ending with `path`, and how much of what identifies it they miss."""
        keys = _keys(path)
        best = next((length for length in range(len(keys), 0, -1) if keys[:length] in self.by_ending), 0)
        return max(min(len(keys), _IDENTIFYING_PARTS) - best, 0), self.by_ending.get(keys[:best], [])

    def locate(self, source: Path, rows: Sequence[tuple[int, str, str]]) -> list[str]:
        """`rows` are (line, path, words that may name its domain). Returns names relative to the root, or absolute."""
        folder = os.path.relpath(source.parent, self.root).removesuffix(".")
        matches = []
        for _, path, _ in waiting(rows, desc="locating", unit=" images"):
            name = self._direct(path, folder)
            missed, names = (0, [name]) if name else self._by_ending(path)
            if (missed or not names) and (outside := source.parent / path.replace("\\", "/")).is_file():
                missed, names = 0, [str(outside.resolve())]
            matches.append((missed, names))
        matches = _narrowed(matches, [hint for *_, hint in rows], _is_named)
        matches = _narrowed(matches, [f"{folder}/"] * len(rows), str.startswith)
        # A missing image must not borrow its namesake from another domain: every row has to match as well as the best.
        least_missed = min((missed for missed, names in matches if names), default=0)
        problems = []
        for (line, path, _), (missed, names) in zip(rows, matches, strict=True):
            if not names or missed > least_missed:
                problems.append(f"line {line}: {path} was not found")
            elif len(names) > 1:
                problems.append(f"line {line}: {path} could be {' or '.join(names[:3])}")
        if problems:
            raise UserError(f"{source} names images that cannot be located under {self.root}:{listing(problems, 50)}")
        located = [names[0] for _, names in matches]
        self.used.update(located)
        return located

    def unlisted(self) -> list[str]:
        return [f"{path}: not listed" for path in sorted(self.on_disk - self.used)]
