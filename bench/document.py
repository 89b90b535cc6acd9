"""Writes the generated part of docs/performance.md, and its plots, from the records."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from bench import RESULTS, ROOT, records
from bench.peers import KERNELS, OURS
from bench.targets import CPU_TARGETS

PAGE = ROOT / "docs" / "performance.md"
MARKER = "<!-- `python -m bench --stages docs` writes everything below. -->"
COMPILED = RESULTS / "sm_90.jsonl"

Row = dict[str, Any]


def _table(header: str, rows: Sequence[Sequence[Any]]) -> str:
    names = header.split(" | ")
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [names, ["---"] * len(names), *rows])


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _fastest_peer(times: dict[str, list[float]]) -> tuple[str, float]:
    name = min(sorted(times.keys() - {OURS, *KERNELS}), key=lambda name: times[name][1])
    return name, times[name][1]


def _eager(figures: Row) -> Any:
    """Eager PyTorch's figure, or None if it was left out."""
    return figures.get("eager") or figures.get("svd")


def _floor_ms(work: Row, dtype: str, limits: dict[str, float]) -> float:
    return max(work["bytes"] / limits["bandwidth"], work["operations"] / limits.get(dtype, limits["float32"])) / 1e6


def _op_table(record: Row, direction: str, clock: str) -> str:
    rows = []
    for row in record["ops"].values():
        times = row[direction][clock]
        (low, ours, high), (peer, theirs) = times[OURS], _fastest_peer(times)
        plain = _eager(times)
        share = _floor_ms(row[direction], row["dtype"], record["runs"][row["run"]]["limits"]) / ours
        case = f"`{row['case']}`" + ", by the reference" * (row["backend"] == "reference")
        rows.append(
            [
                *(case, row["dtype"], f"{_number(ours)} ({_number(low)}–{_number(high)})"),
                *(
                    f"{peer}, {_number(theirs)}",
                    f"**{theirs / ours:.1f}×**",
                    f"{plain[1] / ours:.1f}×" if plain else "-",
                ),
                f"{share:.0%}",
            ]
        )
    return _table("case | dtype | freqdg, ms | fastest peer, ms | ratio | to eager | share of floor", rows)


def _target_table(record: Row) -> str:
    rows = []
    for target in CPU_TARGETS:
        row = record["ops"].get(f"{target.case.label} {target.case.dtype}")
        times = row[target.direction]["ms"] if row else {}
        if (target.peer or OURS) in times:
            ratio = (times[target.peer][1] if target.peer else _fastest_peer(times)[1]) / times[OURS][1]
            verdict = "missed" if ratio < target.least else "aim met" if ratio >= (target.aim or math.inf) else "met"
            what = "forward" if target.direction == "forward" else "forward + backward"
            bounds = f"{target.least}×", f"{target.aim}×" if target.aim else "-"
            rows.append([f"`{target.case.label}`", what, target.peer or "fastest peer", *bounds, verdict])
    return _table("case | timed | against | must reach | aim | state", rows)


def _transform_table(record: Row) -> str:
    rows = []
    for row in record["transforms"].values():
        (low, ours, high), (peer, theirs), peaks = row["ms"][OURS], _fastest_peer(row["ms"]), row["peak_mib"]
        times = f"{_number(ours)} ({_number(low)}–{_number(high)})", f"{peer}, {_number(theirs)}"
        ratios = f"**{theirs / ours:.1f}×**", f"{row['ms']['eager'][1] / ours:.1f}×"
        rows.append([f"`{row['case']}`", *times, *ratios, f"{peaks[OURS]:.0f}", f"{peaks['eager']:.0f}"])
    return _table("case | freqdg, ms | fastest peer, ms | ratio | to eager | peak MiB | eager's", rows)


def _memory_table(record: Row) -> str:
    rows = []
    for row in record["ops"].values():
        peaks = row["peak_mib"]
        leanest, plain = min(sorted(peaks.keys() - {OURS, *KERNELS}), key=peaks.get), _eager(peaks)
        cells = [f"{row['gradient_mib']:.0f}", f"{peaks[OURS]:.0f}", f"{plain:.0f}" if plain else "-"]
        rows.append([f"`{row['case']}`", row["dtype"], *cells, f"{leanest}, {peaks[leanest]:.0f}"])
    return _table("case | dtype | the gradients | freqdg | eager | leanest peer", rows)


def _reference_table(record: Row) -> str:
    rows = []
    for row in record["ops"].values():
        times, peaks = row["both"]["ms"], row["peak_mib"]
        if (peer := next((name for name in ("eager", "Gram + eigh") if name in times), None)) and "reference" in times:
            ours = times["reference"][1]
            memory = f"{peaks['reference']:.0f}", f"{peaks[peer]:.0f}"
            rows.append(
                [f"`{row['case']}`", row["dtype"], _number(ours), peer, f"{times[peer][1] / ours:.2f}×", *memory]
            )
    return _table("case | dtype | ms | peer | speed-up | peak MiB | the peer's", rows)


def _scaling(record: Row, stem: str) -> str:
    found = defaultdict(list)
    for name, row in record["scaling"].items():
        found[name.partition(" / ")[0]].append(row)
    series = {name: points for name, points in found.items() if len(points) >= 3}  # a run may have been cut short
    if not series:
        return "Too few sizes were measured.\n"
    figure, rows = Figure(figsize=(13, 5.2), layout="constrained"), []
    for axes, (name, points) in zip(
        figure.subplots(2, (len(series) + 1) // 2, squeeze=False).flat, series.items(), strict=False
    ):
        work = [point["both"]["operations"] / 1e9 for point in points]
        ours = [point["both"]["ms"][OURS][1] for point in points]
        peers = [_fastest_peer(point["both"]["ms"])[1] for point in points]
        axes.loglog(work, peers, "s-", color="tab:gray", label="fastest peer")
        axes.loglog(work, ours, "o-", color="tab:blue", label=OURS)
        axes.loglog(work, [ours[-3] * w / work[-3] for w in work], ":", color="tab:blue", label="proportional")
        axes.set(title=name, xlabel="GFLOP", ylabel="ms")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        memory = [point["peak_mib"][OURS] for point in points]
        eager = [_eager(point["both"]["ms"]) for point in points]
        growth = [f"{values[-1] / values[-3]:.1f}×" for values in (work, ours, memory)]
        growth.append(f"{eager[-1][1] / eager[-3][1]:.1f}×" if eager[-1] and eager[-3] else "-")
        least = min(p / t for p, t in zip(peers, ours, strict=True))
        rows.append(
            [
                name,
                f"`{points[-3]['case']}` to `{points[-1]['case'].partition(' ')[2]}`",
                *growth,
                f"{least:.1f}×",
            ]
        )
    figure.axes[0].legend()
    figure.savefig(PAGE.parent / "images" / f"{stem}.png", dpi=80)
    header = (
        "sweep | range | work grows | time grows | memory grows | eager's time grows | least ratio to the fastest peer"
    )
    return f"![Time against work](images/{stem}.png)\n\n{_table(header, rows)}"


def _steps_table(record: Row) -> str:
    rows = [
        [
            *((row["case"], row["batch"], row["dtype"]) if name == OURS else ("",) * 3),
            *(name, f"{1e3 * row['batch'] / times[1]:.1f}", f"{times[1] / row['ms'][OURS][1]:.2f}×"),
        ]
        for row in record["steps"].values()
        for name, times in row["ms"].items()
    ]
    return _table("step | batch | autocast | model | images a second | time over freqdg's", rows)


def _run_sentence(run: Row) -> str:
    limits = run["limits"]
    half = f" and {limits['bfloat16']:.0f} in bfloat16" if "bfloat16" in limits else ""
    return (
        f"{', '.join(f'{name} {number}' for name, number in run['versions'].items())}; commit {run['commit']}. "
        f"Measured limits: {limits['bandwidth']:.0f} GB/s, {limits['float32']:.0f} GFLOP/s in float32{half}."
    )


def _hardware_section(record: Row, stem: str) -> list[str]:
    stages = [record.get(stage, {}) for stage in ("ops", "scaling", "steps", "transforms")]
    parts = [
        f"## {record['hardware']}\n",
        f"{' '.join(map(_run_sentence, record['runs'].values()))} "
        f"Every contender's times and errors are in [the record](../bench/results/{stem}.json).\n",
    ]
    if stages[0]:
        for direction, title in (("both", "Forward + backward"), ("forward", "Forward")):
            for clock, suffix in (("ms", ""), ("graph_ms", ", replayed from a CUDA graph")):
                if all(clock in row[direction] for row in stages[0].values()):
                    parts += [f"### {title}{suffix}\n", _op_table(record, direction, clock)]
        parts += ["### Peak memory above the inputs, forward + backward, MiB\n", _memory_table(record)]
        if any("reference" in row["both"]["ms"] for row in stages[0].values()):
            parts += ["### The reference back end, forward + backward\n", _reference_table(record)]
        if "threads" in record["hardware"]:
            parts += ["### Targets\n", _target_table(record)]
    if stages[3]:
        parts += ["### Transforms, float32\n", _transform_table(record)]
    if stages[1]:
        parts += ["### Scaling, forward + backward, float32\n", _scaling(record, stem)]
    if stages[2]:
        parts += ["### Training steps\n", _steps_table(record)]
    return parts


def _compiled_section() -> list[str]:
    calls = defaultdict(list)
    for launch in map(json.loads, COMPILED.read_text().splitlines()):
        calls[launch["call"], launch["dtype"]].append(launch)
    rows = []
    for (call, dtype), launches in calls.items():
        directions = [[x for x in launches if x["direction"] == direction] for direction in ("forward", "backward")]
        rows.append(
            [
                *(
                    call,
                    "complex64" if "complex" in call else dtype,
                    " + ".join(str(len(group)) for group in directions),
                ),
                " + ".join(f"{sum(x['tensor_bytes'] for x in group) / 2**20:.0f}" for group in directions),
                *(max(x["registers"] for x in launches), max(x["spill_bytes"] for x in launches)),
                max(x["shared_bytes"] for x in launches) // 1024,
                *(sum(x["tensor_core"].get(kind, 0) for x in launches) for kind in ("wgmma.mma_async", "mma.sync")),
            ]
        )
    return [
        "## The Triton kernels as compiled for sm_90\n",
        "These figures come from the compiler, not from a run: `python -m bench.compiled > bench/results/sm_90.jsonl`, "
        "which also lists each kernel. Launches and MiB are forward + backward, and MiB adds up the tensors that each "
        "launch is given. Registers, spills and shared memory are the most in any of the op's kernels; the last two "
        "columns count tensor-core instructions in their PTX.\n",
        _table("call | dtype | launches | MiB | registers | spilled bytes | shared KiB | wgmma | mma", rows),
    ]


def write_page() -> None:
    (PAGE.parent / "images").mkdir(exist_ok=True)
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER + "\n"]
    for path in sorted(RESULTS.glob("*.json")):
        parts += _hardware_section(records.read(path), path.stem)
    PAGE.write_text("\n".join(parts + _compiled_section()))
