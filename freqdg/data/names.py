"""Names as people type them: when two are the same, their order, and what split they mean."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntFlag

from freqdg.errors import UserError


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
_COPY = re.compile(r"copy_of_(.+)|(.+?)_\(?(?:copy|backup|bak|old)(?:_?\(?\d+\)?)?\)?|(.+?)_?\(\d+\)")


def name_key(name: str) -> str:
    """Equal for names that differ only in case, separators or Unicode form."""
    return re.sub(r"(?<=[^\s_-])[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip()).rstrip("_")


def natural_order(name: str) -> list[tuple[int, int, str]]:
    return [(0, int(p), p) if p.isdecimal() else (1, 0, p) for p in re.split(r"(\d+)", name_key(name)) if p]


def split_named(name: str) -> Split | None:
    return _SPLITS.get(name_key(name))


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
    return "".join(f"\n  {item}" for item in items[:most]) + more
