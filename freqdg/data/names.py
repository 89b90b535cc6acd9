"""Names as people type them: when two are the same, their order, and what split they mean."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntFlag
from functools import lru_cache
from pathlib import Path

from freqdg.errors import UserError, printable


class Split(IntFlag):
    """An image can be in several: PACS lists every image for testing, and again for training or validation."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 4


_SPLITS = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    **dict.fromkeys(("full", "all"), Split.NONE),
}
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # NFKC would also make x² into x2
_COPY = re.compile(r"copy_of_(.+)|(.+?)_\(?(?:copy|backup|bak|old)(?:_?\(?\d+\)?)?\)?|(.+?)_?\(\d+\)")


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """Equal for names that differ only in case, in the separators between their words, or in Unicode form."""
    plain = unicodedata.normalize("NFC", name).translate(_FULL_WIDTH).casefold().strip()
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", "_", plain)


def words(name: str) -> list[str]:
    return re.findall(r"[^\s_.-]+", name_key(name))


def is_among(name: str, longer: str) -> bool:
    """Whether the name's words are a run of the longer one's."""
    return f" {' '.join(words(name))} " in f" {' '.join(words(longer))} "


def natural_order(name: str) -> list[tuple[int, int, str]]:
    return [(0, int(p), p) if p.isdecimal() else (1, 0, p) for p in re.split(r"(\d+)", name_key(name)) if p]


def split_named(name: str) -> Split | None:
    return _SPLITS.get(name_key(name))


def split_in(name: str) -> Split | None:
    """By the last split word in a name, such as `train_images`. `all` and `full` count only alone."""
    return next((split for word in reversed(words(name)) if (split := _SPLITS.get(word))), split_named(name))


def split_of_file(path: Path) -> Split:
    """By its name, or else its folder's."""
    split = split_in(original_of(path.stem) or path.stem)
    return (split_named(path.parent.name) or Split.NONE) if split is None else split


def original_of(name: str) -> str | None:
    """The key that a file manager's copy, such as `dog (1)` or `dog - Copy`, was made from."""
    match = _COPY.fullmatch(name_key(name))
    return match and next(group for group in match.groups() if group)


def find_name(wanted: str, names: Sequence[str], kind: str) -> int:
    for key in (str, name_key, lambda name: name_key(name).replace("_", "")):
        matches = [i for i, name in enumerate(names) if key(name) == key(wanted)]
        if len(matches) == 1:
            return matches[0]
    raise UserError(f"there is no {kind} {wanted!r}; choose from: {', '.join(names)}")


def listing(items: Sequence[str], most: int = 10) -> str:
    more = f"\n  and {len(items) - most:,} more" if len(items) > most else ""
    return "".join(f"\n  {printable(item)}" for item in items[:most]) + more
