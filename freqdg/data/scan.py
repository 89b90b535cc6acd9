"""One walk over a folder."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from freqdg.data.waiting import waiting

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    *(".pbm", ".jp2", ".heic", ".heif"),  # the last two need a Pillow plug-in, but must not vanish without one
)
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@dataclass
class Folder:
    """A folder with images in or below it. `path` is relative to the root, and empty or ends in a slash."""

    name: str
    path: str
    images: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)

    def all_images(self) -> Iterator[str]:
        yield from (self.path + name for name in self.images)
        for child in self.children:
            yield from child.all_images()

    def folder_names(self) -> Iterator[str]:
        yield self.name
        for child in self.children:
            yield from child.folder_names()

    def depths(self) -> Counter[int]:
        """How many folders with images lie 0, 1, 2 ... levels down."""
        depths = Counter({0: 1} if self.images else {})
        for child in self.children:
            depths.update({depth + 1: count for depth, count in child.depths().items()})
        return depths


@dataclass
class Scan:
    root: Path
    tree: Folder
    other_files: list[str]
    ignored: list[str]


def scan(root: Path) -> Scan:
    other_files: list[str] = []
    ignored: list[str] = []

    def visit(name: str, path: str, above: frozenset[str], progress: tqdm) -> Folder:
        folder, real = Folder(name, path), os.path.realpath(root / path)
        with os.scandir(root / path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.casefold() in _SYSTEM_FOLDERS:
                ignored.append(f"{path}{entry.name}: hidden or made by the system")
            elif entry.is_symlink() and os.path.realpath(entry) in above | {real}:
                ignored.append(f"{path}{entry.name}: a link back to a folder above it")
            elif entry.is_dir():
                known = len(other_files)
                child = visit(entry.name, f"{path}{entry.name}/", above | {real}, progress)
                if child.images or child.children:
                    folder.children.append(child)
                elif len(other_files) == known:
                    ignored.append(f"{child.path}: no images")
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                folder.images.append(entry.name)
            else:
                other_files.append(path + entry.name)
        progress.update(len(folder.images))
        return folder

    with waiting(desc="scanning", unit=" images") as progress:
        return Scan(root, visit(root.resolve().name, "", frozenset(), progress), other_files, ignored)
