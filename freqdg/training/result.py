"""What a finished run tells."""

import platform
from importlib.metadata import version
from statistics import mean
from typing import Any

import numpy as np
import torch

from freqdg.errors import printable
from freqdg.ops.native import engine
from freqdg.training.device import device_name
from freqdg.training.progress import Tally
from freqdg.training.scoring import accuracy
from freqdg.training.world import World

Confusions = dict[str, np.ndarray]


def _environment(world: World) -> dict[str, Any]:
    return {
        "device": device_name(world.device),
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "instruction_set": None if engine.unavailable() else engine.current().isa,
        "python": platform.python_version(),
        **{name: version(name) for name in ("freqdg", "torch", "timm", "pillow")},
    }


def make_result(
    selected: Confusions, last: Confusions, selection: dict[str, Any], tally: Tally, left_out: list[str], world: World
) -> dict[str, Any]:
    """The confusions are each target's, under the selected weights and the last. `selection` is the model's record."""
    targets = {
        name: {"accuracy": accuracy(table), "last_accuracy": accuracy(last[name]), "images": int(table.sum())}
        for name, table in selected.items()
    }
    spent = tally.record()
    return {
        "target": ", ".join(targets) or None,
        "target_accuracy": mean(map(accuracy, selected.values())) if targets else None,
        "target_images": sum(score["images"] for score in targets.values()),
        "targets": targets,
        "validation_accuracy": selection["validation_accuracy"],
        "sources": selection.get("sources", {}),
        "selected_step": selection["step"],
        "backends": {op: "+".join(names) for op, names in spent["backends"].items()},
        "seconds": round(spent["seconds"], 1),
        "images_per_second": tally.images_per_second,
        "peak_memory_mib": tally.peak_mib,
        "left_out": left_out,
        "environment": _environment(world),
        "target_confusion": np.sum(list(selected.values()), 0).tolist() if targets else None,
    }


def summary(result: dict[str, Any]) -> str:
    scores = [f"{s['accuracy']:.1f}% on {name} ({s['images']:,} images)" for name, s in result["targets"].items()]
    selected = f"Selected step {result['selected_step']}: {result['validation_accuracy']:.1f}% on source validation"
    rate = result["images_per_second"]
    lines = {
        "Validation": ", ".join(f"{name} {score:.1f}%" for name, score in result["sources"].items()),
        "Speed": rate and f"{rate:,.1f} images a second, in {result['peak_memory_mib']:,} MiB at the peak",
        "Kernels": ", ".join(f"{op} {name}" for op, name in result["backends"].items()),
    }
    return printable("\n".join([", ".join([selected, *scores]), *(f"{k}: {v}" for k, v in lines.items() if v)]))
