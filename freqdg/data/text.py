from pathlib import Path

from charset_normalizer import from_path

from freqdg.errors import UserError


def read_text(path: Path) -> str:
    """A list, manifest or recipe, in any of the encodings that editors and spreadsheets save."""
    decoded = from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if decoded is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return str(decoded)
