"""What makes two runs the same run: for resuming, default folder names, sweeps and reports.

It is the settings that act on the run's method, the data's and the weights' contents, and the number of processes. The
order of keys plays no part, nor do paths, nor does a setting at its default, so a later release can add one.
"""

import json
from collections.abc import Mapping
from typing import Any, get_args

from freqdg.models.factory import FROM_SCRATCH, GFNET_WIDTHS
from freqdg.training.config import READING, Config, Group

Description = Mapping[str, Any]  # what config.json holds

_DEFAULTS = Config().model_dump()
_TEACHERS = ("teacher_momentum", "consistency_weight", "temperature", "mix_alpha")


def _conditions(config: Mapping[str, Any]) -> dict[str, bool]:
    """Whether each setting acts, of those that need not."""
    c = _DEFAULTS | dict(config)
    famlp, ffdi = c["method"] == "famlp", c["method"] == "ffdi"
    teaches, bands = c["method"] == "fact" or (famlp and c["teacher"]), ffdi and (c["high"] or c["low"])
    groups: dict[tuple[str, ...], bool] = {
        ("lff", "lre", "teacher"): famlp,
        ("lre_width", "lre_rank", "rates.enhancement"): famlp and c["lre"],
        ("rates.filter",): (famlp and c["lff"]) or c["backbone"] in GFNET_WIDTHS,
        ("both_views",): famlp and c["teacher"],
        _TEACHERS: teaches,
        ("high", "low", "noise"): ffdi,
        ("auxiliary_weight", "rates.auxiliary", "rates.disentangler", "rates.decoder"): bands,
        ("radius", "radius_at"): bands or (ffdi and c["noise"]),
        ("pretrained",): not (c["weights"] or c["backbone"] in FROM_SCRATCH),
    }
    return {key: acts for keys, acts in groups.items() for key in keys}


METHOD_SETTINGS = frozenset(_conditions({})) - {"pretrained"}


def idle_settings(config: Mapping[str, Any]) -> set[str]:
    """Those that belong to another method, or to a part that is switched off."""
    return {key for key, acts in _conditions(config).items() if not acts}


def acting_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """With each rate as `rates.GROUP`, which is None where it is the learning rate."""
    flat = _DEFAULTS | dict(config)
    rates, idle = flat.pop("rates"), idle_settings(config) | {"data", *READING}
    flat |= {"drops": sorted(flat["drops"]), "weights": flat["weights"] or None}
    for group in get_args(Group):
        flat[f"rates.{group}"] = None if rates.get(group) == flat["learning_rate"] else rates.get(group)
    return {key: value for key, value in flat.items() if key not in idle}


def identity(description: Description) -> dict[str, Any]:
    """A stored run may lack the two digests. It is then known by its images' names and its weights' path."""
    settings, data = acting_settings(description["config"]), description["data"]
    settings["weights"] = description.get("weights_content") or settings["weights"]
    settings |= {"data": data["fingerprint"], "images": data.get("content"), "processes": description.get("processes")}
    defaults = _DEFAULTS | {"processes": 1}
    return {key: value for key, value in sorted(settings.items()) if value not in (None, defaults.get(key))}


def key_of(description: Description, *aside: str) -> str:
    """The identity as text, without the settings `aside`."""
    return json.dumps({key: value for key, value in identity(description).items() if key not in aside})


def completed(description: Description, other: Description, moved: bool) -> Description:
    """With the digests that it lacks taken from `other`, where that names the same files.

    With `moved`, images of the same names count as the same files wherever they lie.
    """
    config, data, result = description["config"], description["data"], dict(description)
    if data["fingerprint"] == other["data"]["fingerprint"] and (moved or config["data"] == other["config"]["data"]):
        result["data"] = data if data.get("content") else {**data, "content": other["data"].get("content")}
    if config.get("weights") == other["config"].get("weights"):
        result["weights_content"] = description.get("weights_content") or other.get("weights_content")
    return result


def differences(stored: Description, new: Description) -> list[str]:
    """In words. None if they are the same run."""
    stored, new = completed(stored, new, moved=True), completed(new, stored, moved=True)
    old, now = ({"processes": 1} | _DEFAULTS | identity(description) for description in (stored, new))
    words = {"data": "the images' names, labels or splits differ", "images": "the images' contents differ"}
    if stored["config"].get("weights") and new["config"].get("weights"):
        words["weights"] = "the weights file's contents differ"
    changed = [key for key in old | now if old.get(key) != now.get(key)]
    return [words.get(key) or f"{key} was {old.get(key)!r}, now {now.get(key)!r}" for key in changed]
