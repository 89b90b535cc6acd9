"""From `--data` to a catalog."""

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path

import huggingface_hub

from freqdg.data.catalog import Catalog
from freqdg.data.folders import read_folders
from freqdg.data.lists import LIST_SUFFIXES, Row, parse_list, read_lists
from freqdg.data.manifest import COLUMNS, NoManifest, parse_manifest, read_manifests
from freqdg.data.names import split_of_file
from freqdg.data.parquet import read_parquet
from freqdg.data.scan import Scan, scan
from freqdg.data.tables import TABLE_SUFFIXES, seems_to_describe
from freqdg.data.waiting import waiting
from freqdg.errors import UserError


def _download(repository: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet"))
    except Exception as error:  # the hub's client has many, and they change
        raise UserError(f"could not download the data set {repository!r} from the Hugging Face hub: {error}") from error


def _open_file(path: Path, columns: Mapping[str, str]) -> Catalog:
    if path.suffix.lower() == ".parquet":
        return read_parquet([path], columns)
    if path.suffix.lower() not in (*TABLE_SUFFIXES, *LIST_SUFFIXES):
        raise UserError(f"{path} is not a folder, a manifest or a Parquet file; unpack an archive first")
    try:
        rows = parse_manifest(path, columns)
    except NoManifest as error:
        raise UserError(f"{error}. For split lists, name the folder that holds them and the images") from None
    return read_manifests(scan(path.parent), {path: rows})


def _open_named_lists(root: Path, patterns: Sequence[str]) -> Catalog:
    lists: dict[Path, list[Row]] = {}
    for pattern in patterns:
        matches = [root / name for name in glob.glob(pattern, root_dir=root)] or map(Path, glob.glob(pattern))  # noqa: PTH207
        paths = sorted(path for match in matches for path in (match.rglob("*") if match.is_dir() else [match]))
        texts = [path for path in paths if path.suffix.lower() in LIST_SUFFIXES and not path.name.startswith(".")]
        if not (named := {path: rows for path in texts if (rows := parse_list(path))}):
            raise UserError(f"there is no list of `path label` lines at {pattern!r}, in {root} or the current folder")
        lists |= named
    return read_lists(scan(root), lists)


def _open_folder(found: Scan, columns: Mapping[str, str]) -> Catalog:
    """A manifest comes before lists, and lists before the folders' own layout."""
    root, images = found.root, sum(1 for _ in found.tree.all_images())

    def files(*suffixes: str) -> list[Path]:
        return [root / name for name in found.other_files if name.lower().endswith(suffixes)]

    manifests, refusals = {}, {}
    for path in files(*TABLE_SUFFIXES):
        try:
            manifests[path] = parse_manifest(path, columns)
        except NoManifest as error:
            refusals[path] = error
    texts = waiting([] if manifests else files(*LIST_SUFFIXES), desc="reading lists")
    lists = {path: rows for path in texts if (rows := parse_list(path))}
    if not (manifests or lists) and files(".parquet") and not found.tree.depths().keys() - {0, 1}:
        return read_parquet(files(".parquet"), columns, found.ignored)
    if not (manifests or lists or images):
        raise UserError(f"{root} holds no images, manifest or Parquet files")

    if manifests:  # another split's must not be lost to a slip in its header
        suspects = [path for path in refusals if split_of_file(path) and any(map(split_of_file, manifests))]
    else:
        suspects = list(refusals) if lists else files("")
    for path in suspects:
        refusal = refusals.get(path)
        if (refusal and refusal.close) or seems_to_describe(path, found, images):
            problem = refusal or f"{path} is not a manifest with a header, nor a list of `path label` lines"
            way_out = "name the lists with --lists" if lists else "read the folders alone with --layout folders"
            raise UserError(f"{problem}. It seems to describe the images; if it does not, {way_out}")
    if manifests:
        return read_manifests(found, manifests)
    if columns:
        raise next(iter(refusals.values()), UserError(f"columns are named, but {root} has no manifest"))
    return read_lists(found, lists) if lists else read_folders(found)


def open_dataset(
    data: str | Path | None, layout: str = "auto", lists: Sequence[str] = (), columns: Mapping[str, str] | None = None
) -> Catalog:
    """A folder, a manifest, a Parquet file or `hf:owner/name`. None is the built-in demonstration.

    Where discovery cannot know, one of the others says how to read it: `layout="folders"`, the paths or patterns of
    the `lists`, or the names of a table's `columns`.
    """
    columns = columns or {}
    if unknown := columns.keys() - COLUMNS.keys():
        raise UserError(f"there is no column {unknown.pop()!r} to name; they are {', '.join(COLUMNS)}")
    if (given := (layout != "auto") + bool(lists) + bool(columns)) > 1:
        raise UserError("give only one of layout, lists and columns")
    if data is None:
        if given:
            raise UserError("layout, lists and columns describe --data, which is not given")
        from freqdg.data.demo import demo_digits  # scikit-learn takes a second to import

        return demo_digits()
    path = _download(str(data)[3:]) if str(data).startswith("hf:") else Path(data).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        if given and not columns:
            raise UserError(f"layout and lists are for a folder, and {path} is a file")
        return _open_file(path, columns)
    if lists:
        return _open_named_lists(path, lists)
    return read_folders(scan(path)) if layout == "folders" else _open_folder(scan(path), columns)
