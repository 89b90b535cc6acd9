"""What every data layout is read into."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from freqdg.data.names import Split, name_key, natural_order
from freqdg.data.waiting import waiting
from freqdg.errors import UserError


class Entry(NamedTuple):
    name: str  # what the source opens it by
    domain: str
    label: str
    split: Split = Split.NONE


class Source(Protocol):
    def open(self, name: str) -> IO[bytes]: ...


def digest(content: Any) -> int:
    """64 bits, of bytes or a contiguous array."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


@dataclass(frozen=True)
class Files:
    root: Path

    def open(self, name: str) -> IO[bytes]:
        return (self.root / name).open("rb")


@dataclass(frozen=True)
class Catalog:
    """One row per image, in flat arrays."""

    layout: str
    source: Source
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    names: pa.Array
    domain: np.ndarray
    label: np.ndarray
    split: np.ndarray
    ignored: tuple[str, ...]  # each with its reason

    def __len__(self) -> int:
        return len(self.label)

    def name(self, index: int) -> str:
        return self.names[index].as_py()

    def counts(self) -> dict[str, dict[str, int]]:
        """domain -> class -> images, without the classes that a domain lacks"""
        table = np.zeros((len(self.domains), len(self.classes)), int)
        np.add.at(table, (self.domain, self.label), 1)
        return {
            domain: {name: int(n) for name, n in zip(self.classes, row, strict=True) if n}
            for domain, row in zip(self.domains, table, strict=True)
        }

    def fingerprint(self) -> str:
        """Of file names, domains, labels and splits. Moving the data does not change it."""
        digest = hashlib.sha256(repr((self.domains, self.classes)).encode())
        for column in (self.domain, self.label, self.split):
            digest.update(column.astype("<i4").tobytes())
        for name in self.names:
            digest.update(name.as_py().rpartition("/")[2].encode() + b"\0")
        return digest.hexdigest()[:16]

    @cached_property
    def digests(self) -> np.ndarray:
        """Of each image's bytes, and 0 for one that cannot be opened."""

        def of(index: int) -> int:
            try:
                with self.source.open(self.name(index)) as file:
                    return digest(file.read())
            except OSError:  # reported when the images are decoded
                return 0

        runs = np.array_split(np.arange(len(self)), len(self) // 256 + 1)
        with ThreadPoolExecutor(8) as threads:
            done = threads.map(lambda run: np.array([of(index) for index in run], "<u8"), runs)
            return np.concatenate(list(waiting(done, "hashing images", len(runs))))

    def content(self) -> str:
        """Of every image's bytes."""
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:16]

    def with_splits_as_domains(self) -> "Catalog":
        """For one domain whose splits are what differs, as VisDA's are."""
        flags, domain = np.unique(self.split, return_inverse=True)
        names = tuple(str(Split(int(flag)).name or "other").lower() for flag in flags)
        return replace(self, domains=names, domain=domain, split=np.zeros_like(self.split))


def _numbered(spellings: Iterable[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The distinct names, each in its commonest spelling, and every spelling's number."""
    counts, chosen = Counter(spellings), {}
    for spelling in sorted(counts, key=lambda s: (counts[s], s)):
        chosen[name_key(spelling)] = spelling
    names = tuple(sorted(chosen.values(), key=natural_order))
    number = {name_key(name): i for i, name in enumerate(names)}
    return names, {spelling: number[name_key(spelling)] for spelling in counts}


def _check_spellings(entries: Sequence[Entry]) -> None:
    """Domains and splits may each spell a class their own way. Side by side, two spellings may be two classes."""
    seen: dict[tuple[str, Split, str], str] = {}
    for domain, split, label in sorted({(entry.domain, entry.split, entry.label) for entry in entries}):
        spelling = unicodedata.normalize("NFC", label)
        if (other := seen.setdefault((name_key(domain), split, name_key(label)), spelling)) != spelling:
            raise UserError(
                f"{domain} has the labels {other!r} and {spelling!r}, which may be one class or two. Spell them alike, "
                "or make them differ in more than case and separators"
            )


def build_catalog(layout: str, source: Source, entries: Sequence[Entry], ignored: Sequence[str] = ()) -> Catalog:
    """Labels are numbered over all domains together, so one that lacks a class shifts nothing."""
    _check_spellings(entries)
    domains, domain_of = _numbered(entry.domain for entry in entries)
    classes, label_of = _numbered(entry.label for entry in entries)
    rows: dict[str, tuple[int, int, int]] = {}
    for name, domain, label, split in waiting(entries, desc="indexing", unit=" images"):
        row = domain_of[domain], label_of[label]
        earlier = rows.get(name, (*row, 0))
        if earlier[:2] != row:
            raise UserError(
                f"{name} is listed as {domains[earlier[0]]} / {classes[earlier[1]]} and as {domain} / {label}"
            )
        rows[name] = (*row, earlier[2] | int(split))
        if rows[name][2] & Split.TRAIN.value and rows[name][2] & Split.VALIDATION.value:
            raise UserError(f"{name} is listed for both training and validation")
    names = sorted(rows, key=lambda name: (*rows[name][:2], name))
    columns = np.array([rows[name] for name in names], np.int32).reshape(-1, 3).T
    try:
        packed = pa.array(names, pa.large_string())
    except UnicodeEncodeError as error:
        raise UserError(f"the file name {error.object!a} is not valid UTF-8; rename it") from error
    return Catalog(layout, source, domains, classes, packed, columns[0], columns[1], columns[2], tuple(ignored))
