"""Parquet files with `image`, `domain` and `label` columns, as the Hugging Face hub stores image data sets."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from freqdg.data.catalog import Catalog, Entry, build_catalog
from freqdg.data.names import find_name, name_key, split_named, split_of_file
from freqdg.data.spool import Spool
from freqdg.data.waiting import waiting
from freqdg.errors import UserError

_REQUIRED = ("image", "domain", "label")


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return features.get(column, {}).get("names")


def _text(value: Any, names: list[str] | None, what: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if (
        not isinstance(value, (int, str))
        or value == ""
        or (isinstance(value, int) and not 0 <= value < len(names or range(2**31)))
    ):
        raise UserError(f"{what} is {value!r}; it must be a name or a class number")
    return names[value] if names and isinstance(value, int) else str(value).strip()


def _image_bytes(value: Any, folder: Path, where: str) -> bytes:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and (folder / value).is_file():
        return (folder / value).read_bytes()
    if not isinstance(value, bytes):
        raise UserError(f"{where}: the image is {value!r:.80}; it must be encoded bytes or an existing file's path")
    return value


def _read_file(path: Path, named: Mapping[str, str], spool: Spool, progress: tqdm) -> list[Entry]:
    file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    columns = {name_key(name): name for name in file.schema_arrow.names if name_key(name) in (*_REQUIRED, "split")}
    for column, name in named.items():
        index = find_name(name, file.schema_arrow.names, "column")
        columns["image" if column == "path" else column] = file.schema_arrow.names[index]
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise UserError(
            f"{path} has no {missing[0]!r} column; it has {', '.join(file.schema_arrow.names)}. --columns can name one"
        )
    names = {key: _class_names(file.schema_arrow, column) for key, column in columns.items()}
    file_split = split_of_file(path)
    entries: list[Entry] = []
    for batch in file.iter_batches(batch_size=256, columns=list(columns.values())):
        for row in batch.to_pylist():
            where = f"{path.name}, row {len(entries)}"
            word = row.get(columns.get("split"))
            if (split := split_named(str(word)) if word else file_split) is None:
                raise UserError(f"{where}: the split is {word!r}; it must be train, val, test or empty")
            domain, label = (_text(row[columns[key]], names[key], f"{where}: the {key}") for key in ("domain", "label"))
            entries.append(
                Entry(spool.add(_image_bytes(row[columns["image"]], path.parent, where), where), domain, label, split)
            )
        progress.update(len(batch))
    return entries


def read_parquet(paths: Sequence[Path], columns: Mapping[str, str], ignored: Sequence[str] = ()) -> Catalog:
    spool, entries = Spool(), []
    with waiting(desc="reading Parquet", unit=" images") as progress:
        for path in paths:
            try:
                entries += _read_file(path, columns, spool, progress)
            except pa.ArrowException as error:
                raise UserError(f"{path} is not readable Parquet: {error}") from error
    if not entries:
        raise UserError(f"{paths[0]} has no rows")
    return build_catalog("parquet", spool, entries, ignored)
