"""Finding listed images on this machine, whoever's machine the list was written on."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from freqdg.data.names import listing, name_key
from freqdg.data.scan import Scan
from freqdg.errors import UserError

_IDENTIFYING_PARTS = 3  # <domain>/<class>/<image>


def _parts(path: str) -> list[str]:
    """From the file name upwards, compared as Windows and macOS compare them."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return [part for part in reversed(parts) if part not in ("", ".", "..")]


def _shared(a: list[str], b: list[str]) -> int:
    count = 0
    for x, y in zip(a, b, strict=False):
        if x != y and (count == 0 or name_key(x) != name_key(y)):
            break
        count += 1
    return count


class Locator:
    def __init__(self, found: Scan) -> None:
        self.root, self.base = found.root, os.path.abspath(found.root)  # noqa: PTH100
        self.on_disk = set(found.tree.all_images())
        self.used: set[str] = set()

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.on_disk:
            index[_parts(path.rpartition("/")[2])[0]].append(path)
        return index

    def _direct(self, path: str, folder: str) -> str | None:
        """The path as written: from the list's folder, from the root, or absolute."""
        path = path.replace("\\", "/")
        for name in (os.path.normpath(f"{folder}/{path}" if folder else path), os.path.normpath(path)):
            name = name.removeprefix(f"{self.base}/")
            if name in self.on_disk:
                return name
        return None

    def _by_ending(self, path: str, hint: str) -> tuple[int, list[str]]:
        """The images that share the longest ending with `path`, and how much of what identifies it they miss."""
        wanted = _parts(path) or [""]
        scores = {name: _shared(wanted, _parts(f"{self.base}/{name}")) for name in self.by_name.get(wanted[0], ())}
        best = max(scores.values(), default=0)
        names = sorted(name for name, score in scores.items() if score == best)
        if len(names) > 1:
            names = [name for name in names if name_key(hint) in map(name_key, name.split("/"))] or names
        return max(min(len(wanted), _IDENTIFYING_PARTS) - best, 0), names

    def locate(self, source: Path, rows: Sequence[tuple[int, str, str]]) -> list[str]:
        """`rows` are (line, path, domain if known). Returns names relative to the root, or absolute."""
        folder = os.path.relpath(source.parent, self.root).removesuffix(".")
        matches = []
        for _, path, hint in tqdm(rows, desc=f"locating {source.name}", unit=" images", delay=1, leave=False):
            name = self._direct(path, folder)
            missed, names = (0, [name]) if name else self._by_ending(path, hint)
            if (missed or not names) and (outside := source.parent / path.replace("\\", "/")).is_file():
                missed, names = 0, [str(outside.resolve())]
            matches.append((missed, names))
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
