"""Records of an earlier format, as this one has them. Stored files are never rewritten for it."""

from typing import Any

from torch import Tensor

from freqdg.training.config import Config
from freqdg.training.methods import METHODS


def _description(record: dict[str, Any]) -> None:
    """Version 1 stored every method's settings in each run."""
    config, data = record["config"], record["data"]
    kind = METHODS[config["method"]].Settings if config["method"] in METHODS else Config
    own = {key: value for key, value in config.items() if key in kind.model_fields}
    for key in config.keys() - own.keys():
        del config[key]
    record["idle"] = sorted(kind.model_construct(**own).idle())
    data["sources"] = [name for name in data["domains"] if name != config["target"]]


def from_version_1(record: dict[str, Any]) -> None:
    """In place, for a record of any kind."""
    for description in record["runs"].values() if "runs" in record else [record] * ("config" in record):
        _description(description)
    if "target_accuracy" in record:
        score = {"accuracy": record["target_accuracy"], "last_accuracy": None, "images": record["target_images"]}
        record |= {"targets": {record["target"]: score}, "sources": {}}
        record |= {"images_per_second": None, "peak_memory_mib": None}


def tensors_from_version_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of a resume state. SGD was the only optimiser."""
    old, new = "momentum.", "optimiser.momentum_buffer."
    return {new + name.removeprefix(old) if name.startswith(old) else name: x for name, x in tensors.items()}
