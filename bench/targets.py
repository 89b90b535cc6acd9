"""The speed that the CPU kernels are held to, in float32, forward + backward, as ratios within one run."""

from collections.abc import Iterator
from statistics import geometric_mean

from bench.cases import SEQUENCES, SERIES, VOLUMES, classify, grid, images, layer, projection, tokens
from bench.records import Record, speed_up
from freqdg.benchmark.peers import EAGER

# (case, the peer or None for the fastest, must reach, aim)
_OPS = (
    (layer(16, 768), EAGER, 3, 5),
    (layer(32, 192), EAGER, 3, 5),
    (tokens(16, 768), None, 4, 10),
    (grid(64, 384), None, 8, 15),
    (images(48), None, 4, 10),
    *((case, EAGER, 2, 5) for case in (SEQUENCES, SERIES, VOLUMES)),
    (projection(16, 64), None, 2, 4),
    (classify(48, 512), None, 2, 4),
    (classify(48, 512, 65), None, 2, 3),
)
_PLAIN_STEP = "plain backbone with teacher"


def _ratios(record: Record) -> Iterator[tuple[str, float, float, float]]:
    for case, peer, least, aim in _OPS:
        if row := record.get("ops", {}).get(f"{case.label} {case.dtype}"):
            yield case.label, speed_up(row["both"]["ms"], peer), least, aim
    if fresh := [speed_up(row["both"]["ms"]) for row in record.get("fresh", {}).values()]:
        yield "fresh shapes, geometric mean", geometric_mean(fresh), 2.5, 4
        yield "fresh shapes, worst", min(fresh), 1, 1.5
    for row in record.get("steps", {}).values():
        if _PLAIN_STEP in row["both"]["ms"]:
            yield f"{row['case']}, to the {_PLAIN_STEP}", speed_up(row["both"]["ms"], _PLAIN_STEP), 1 / 1.1, 1 / 1.05


def report(record: Record) -> Iterator[str]:
    for name, ratio, least, aim in _ratios(record):
        verdict = "MISSED" if ratio < least else "met" if ratio < aim else "aim met"
        yield f"{name}: {ratio:.2f}x, of {least:.3g}x needed and {aim:.3g}x aimed for: {verdict}"
