"""From `--data` to a catalog."""

from pathlib import Path

import huggingface_hub
from tqdm import tqdm

from freqdg.data.catalog import Catalog
from freqdg.data.folders import read_folders
from freqdg.data.lists import parse_list, read_lists
from freqdg.data.manifest import parse_manifest, read_manifest
from freqdg.data.names import listing
from freqdg.data.parquet import read_parquet
from freqdg.data.scan import scan
from freqdg.errors import UserError

_TABLES = (".csv", ".tsv")


def _download(repository: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet"))
    except Exception as error:  # the hub's client has many, and they change
        raise UserError(f"could not download the data set {repository!r} from the Hugging Face hub: {error}") from error


def _open_file(path: Path) -> Catalog:
    if path.suffix.lower() == ".parquet":
        return read_parquet([path])
    if path.suffix.lower() not in (*_TABLES, ".txt"):
        raise UserError(f"{path} is not a folder, a CSV manifest or a Parquet file; unpack an archive first")
    if not (rows := parse_manifest(path)):
        raise UserError(f"{path} has no header with the columns path, label and domain. For lists, name their folder")
    return read_manifest(scan(path.parent), path, rows)


def _open_folder(root: Path) -> Catalog:
    """A manifest comes before lists, and lists before the folders' own layout."""
    found = scan(root)

    def files(*suffixes: str) -> list[Path]:
        return [root / name for name in found.other_files if name.lower().endswith(suffixes)]

    manifests = {path: rows for path in files(*_TABLES) if (rows := parse_manifest(path))}
    if len(manifests) > 1:
        raise UserError(f"{root} has several manifests; name one as the data:{listing(list(map(str, manifests)))}")
    if manifests:
        return read_manifest(found, *manifests.popitem())
    texts = tqdm(files(".txt", ".lst"), desc="reading lists", delay=1, leave=False)
    if lists := {path: list_rows for path in texts if (list_rows := parse_list(path))}:
        return read_lists(found, lists)
    if files(".parquet") and not found.tree.depths().keys() - {0, 1}:
        return read_parquet(files(".parquet"), found.ignored)
    if not found.tree.depths():
        raise UserError(f"{root} holds no images, manifest or Parquet files")
    return read_folders(found)


def open_dataset(data: str | Path | None) -> Catalog:
    """A folder, a CSV manifest, a Parquet file or `hf:owner/name`. None is the built-in demonstration."""
    if data is None:
        from freqdg.data.demo import demo_digits  # scikit-learn takes a second to import

        return demo_digits()
    path = _download(str(data)[3:]) if str(data).startswith("hf:") else Path(data).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    return _open_folder(path) if path.is_dir() else _open_file(path)
