"""What makes two runs the same run: for resuming, default folder names, sweeps and reports.

It is the settings that act on the run's method, the code of a user's method, the data's and the weights' contents, and
the number of processes. The order of keys plays no part, nor do paths, nor does a setting at its default, so a later
release can add one.
"""

import json
from collections.abc import Mapping
from typing import Any

from freqdg.training.config import MODEL_GROUPS, READING, Config
from freqdg.training.methods import METHODS, default_settings

Description = Mapping[str, Any]  # what config.json holds

_DEFAULTS = default_settings()
_STARTS = ("weights", "init_from")


def acts(config: Config, key: str) -> bool:
    """It does not if it belongs to another method, or to a part that is switched off."""
    return key.partition(".")[0] in type(config).model_fields and key not in config.idle()


def acting_settings(description: Description) -> dict[str, Any]:
    """With each rate as `rates.GROUP`, which is None where it is the learning rate."""
    config = description["config"]
    kind = METHODS[config["method"]].Settings if config["method"] in METHODS else Config
    flat = {key: _DEFAULTS[key] for key in kind.model_fields} | dict(config)
    rates, idle = flat.pop("rates"), {*description.get("idle", ()), "data", "imports", *READING}
    flat |= {"drops": sorted(flat["drops"]), "weights": flat["weights"] or None}
    for group in (*MODEL_GROUPS, *kind.parts, *rates):
        flat[f"rates.{group}"] = None if rates.get(group) == flat["learning_rate"] else rates.get(group)
    flat |= {"code": code} if (code := description.get("method_code")) else {}
    return {key: value for key, value in flat.items() if key not in idle}


def identity(description: Description) -> dict[str, Any]:
    """A stored run may lack the two digests. It is then known by its images' names and its weights' path."""
    settings, data = acting_settings(description), description["data"]
    settings |= {key: description.get("weights_content") or settings[key] for key in _STARTS if settings[key]}
    settings |= {"data": data["fingerprint"], "images": data.get("content"), "processes": description.get("processes")}
    defaults = _DEFAULTS | {"processes": 1}
    return {key: value for key, value in sorted(settings.items()) if value not in (None, defaults.get(key))}


def key_of(description: Description, *aside: str) -> str:
    """The identity as text, without the settings `aside`."""
    return json.dumps({key: value for key, value in identity(description).items() if key not in aside}, sort_keys=True)


def completed(description: Description, other: Description, moved: bool) -> Description:
    """With the digests that it lacks taken from `other`, where that names the same files.

    With `moved`, images of the same names count as the same files wherever they lie.
    """
    config, data, result = description["config"], description["data"], dict(description)
    if data["fingerprint"] == other["data"]["fingerprint"] and (moved or config["data"] == other["config"]["data"]):
        result["data"] = data if data.get("content") else {**data, "content": other["data"].get("content")}
    if all(config.get(key) == other["config"].get(key) for key in _STARTS):
        result["weights_content"] = description.get("weights_content") or other.get("weights_content")
    return result


def differences(stored: Description, new: Description) -> list[str]:
    """In words. None if they are the same run."""
    stored, new = completed(stored, new, moved=True), completed(new, stored, moved=True)
    old, now = ({"processes": 1} | _DEFAULTS | identity(description) for description in (stored, new))
    words = {"data": "the images' names, labels or splits differ", "images": "the images' contents differ"}
    words["code"] = "the method's code differs"
    for key in _STARTS:
        if stored["config"].get(key) and new["config"].get(key):
            words[key] = f"the {key} file's contents differ"
    changed = [key for key in old | now if old.get(key) != now.get(key)]
    return [words.get(key) or f"{key} was {old.get(key)!r}, now {now.get(key)!r}" for key in changed]
