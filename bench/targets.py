"""The speed that the kernels are held to, forward + backward, as ratios within one run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch

from bench.cases import SEQUENCES, SERIES, VOLUMES, classify, grid, images, layer, projection, tokens
from bench.records import Record, speed_up
from freqdg.benchmark.peers import EAGER
from freqdg.ops.record import Case

Bounds = tuple[float, float]  # must reach, and aim for
_TEACHER = "plain backbone with teacher"


@dataclass(frozen=True)
class _Targets:
    ops: list[tuple[Case, str | None, Bounds]]  # against a peer, or the fastest
    fresh_mean: Bounds
    fresh_worst: Bounds
    steps: dict[str, Bounds]  # against each of these that a step has


def _half(case: Case) -> Case:
    return replace(case, dtype=torch.bfloat16)


_TARGETS = {
    "cpu": _Targets(
        [
            *((case, EAGER, (3, 5)) for case in (layer(16, 768), layer(32, 192))),
            *((case, None, (4, 10)) for case in (tokens(16, 768), images(48))),
            (grid(64, 384), None, (8, 15)),
            *((case, EAGER, (2, 5)) for case in (SEQUENCES, SERIES, VOLUMES)),
            *((case, None, (2, 4)) for case in (projection(16, 64), classify(48, 512))),
            (classify(48, 512, 65), None, (2, 3)),
        ],
        fresh_mean=(2.5, 4),
        fresh_worst=(1, 1.5),
        steps={_TEACHER: (1 / 1.1, 1 / 1.05)},
    ),
    "cuda": _Targets(
        [
            (tokens(64, 768), None, (2, 3.4)),  # each aim is about three times the memory floor
            (_half(tokens(64, 768)), None, (3, 8.3)),
            (_half(grid(256, 384)), None, (5, 10)),
            (_half(layer(16, 768)), None, (3, 6)),
            *((case, "svd", (30, 100)) for case in (projection(16, 32), projection(64, 64))),
            *((case, None, (2, 5)) for case in (projection(16, 32), projection(64, 64))),
            *((case, None, (2, 5)) for case in (classify(48, 512), classify(96, 2048))),
        ],
        fresh_mean=(0, 3),
        fresh_worst=(0.95, 0.95),
        steps={
            "torch.fft and torch.linalg.svd": (5, 5),
            _TEACHER: (0, 1 / 1.25),
            "head in plain PyTorch": (1.2, 1.2),
            "average-pooled head": (0, 1 / 1.1),
        },
    ),
}


def _ratios(record: Record, targets: _Targets) -> Iterator[tuple[str, float, Bounds]]:
    for case, peer, bounds in targets.ops:
        if row := record.get("ops", {}).get(name := f"{case.label} {case.dtype}"):
            yield name + f", to {peer}" * bool(peer), speed_up(row["both"]["ms"], peer), bounds
    if fresh := [speed_up(row["both"]["ms"]) for row in record.get("fresh", {}).values()]:
        yield "fresh shapes, geometric mean", geometric_mean(fresh), targets.fresh_mean
        yield "fresh shapes, worst", min(fresh), targets.fresh_worst
    for row in record.get("steps", {}).values():
        for peer, bounds in targets.steps.items():
            if peer in row["both"]["ms"]:
                yield f"{row['case']}, to {peer}", speed_up(row["both"]["ms"], peer), bounds


def report(record: Record, device_type: str) -> Iterator[str]:
    for name, ratio, (least, aim) in _ratios(record, _TARGETS[device_type]):
        verdict = "MISSED" if ratio < least else "met" if ratio < aim else "aim met"
        yield f"{name}: {ratio:.2f}x, of {f'{least:.3g}x needed and ' * bool(least)}{aim:.3g}x aimed for: {verdict}"
