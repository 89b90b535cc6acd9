from pathlib import Path

from bs4 import UnicodeDammit

from freqdg.errors import UserError


def read_text(path: Path) -> str:
    """A list, manifest or recipe, as its byte-order mark says, else as UTF-8 if it is valid, else as Windows-1252."""
    decoded = UnicodeDammit(path.read_bytes() or b" ", user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    known = decoded.original_encoding in ("utf-8", "utf-16le", "utf-16be", "windows-1252")
    if text and (decoded.contains_replacement_characters or not known):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return text
