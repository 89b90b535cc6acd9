"""Writes the generated part of docs/performance.md, and its plots, from the records."""

from collections import defaultdict
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench import RESULTS, ROOT, records
from bench.records import Record, fastest_peer, speed_up
from freqdg.analysis.text import markdown_table
from freqdg.benchmark.peers import EAGER, OURS

PAGE = ROOT / "docs" / "performance.md"
MARKER = "<!-- `python -m bench --stages docs` writes everything below. -->"


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _call_table(record: Record) -> str:
    measured = [row for stage in ("ops", "transforms") for row in record.get(stage, {}).values()]
    clocks = {"graph_ms": "from a graph", "handed_over_ms": "handed over"}
    clocks, rows = {clock: title for clock, title in clocks.items() if clock in measured[0]["both"]}, []
    for row in measured:
        times, peaks = row["both"]["ms"], row["peak_mib"]
        notes = f", {row['dtype']}" * (row["dtype"] != "float32") + ", by the reference" * (
            row["backend"] == "reference"
        )
        ours = f"`{row['case']}`{notes}", fastest_peer(times), _number(times[OURS][1]), f"**{speed_up(times):.1f}×**"
        eager = (f"{speed_up(times, EAGER):.1f}×", f"{peaks[EAGER]:.0f}") if EAGER in times else "--"
        others = (f"{speed_up(row['both'][clock]):.1f}×" for clock in clocks)
        rows.append([*ours, *others, eager[0], f"{peaks[OURS]:.0f}", eager[1]])
    titles = ["call", "fastest peer", "ms", "speed-up", *clocks.values(), "over eager", "peak MiB", "eager's"]
    return markdown_table(titles, rows, left=2)


def _fresh_section(record: Record, stem: str) -> str:
    kinds = defaultdict(list)
    for name, row in record["fresh"].items():
        kinds[name.rpartition(" ")[0]].append((speed_up(row["both"]["ms"]), row["both"]["ms"][OURS][1]))
    figure = Figure(figsize=(8, 1 + len(kinds) / 4), layout="constrained")
    axes = figure.subplots()
    for place, points in enumerate(kinds.values()):
        for short, face, label in ((True, "none", "under 1 ms"), (False, "tab:blue", "1 ms or more")):
            ratios = [ratio for ratio, ms in points if (ms < 1) == short]
            axes.plot(ratios, [place] * len(ratios), "o", color="tab:blue", mfc=face, label=None if place else label)
    axes.axvline(1, color="tab:gray")
    axes.set(xscale="log", xlabel="speed-up over eager PyTorch", ylim=(len(kinds) - 0.5, -0.5))
    axes.set_yticks(range(len(kinds)), list(kinds))
    axes.set_xticks(ticks := [0.8, 1, 1.5, 2, 3, 4, 6, 10], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(PAGE.parent / "images" / f"{stem}.png", dpi=90)

    rows = sorted(record["fresh"].values(), key=lambda row: speed_up(row["both"]["ms"]))
    ratios, seeds = [speed_up(row["both"]["ms"]) for row in rows], {record["runs"][row["run"]]["seed"] for row in rows}
    return (
        f"{len(rows)} calls, from `--seed {' and '.join(map(str, sorted(seeds)))}`. The geometric mean is "
        f"**{geometric_mean(ratios):.1f}×**, and eager PyTorch is faster on {sum(ratio < 1 for ratio in ratios)}. "
        f"The worst is `{rows[0]['case']}`, at {ratios[0]:.2f}×.\n\n![Speed-up on fresh shapes](images/{stem}.png)\n"
    )


def _steps_table(record: Record) -> str:
    rows = [
        [
            f"{row['case']}, batch {row['batch']}, {row['dtype']}" * (name == OURS),
            *(name, f"{1e3 * row['batch'] / times[1]:.1f}", f"{speed_up(row['both']['ms'], name):.2f}×"),
        ]
        for row in record["steps"].values()
        for name, times in row["both"]["ms"].items()
    ]
    return markdown_table(["step", "model", "images a second", "time over freqdg's"], rows, left=2)


def _hardware_section(record: Record, stem: str) -> list[str]:
    runs = {f"torch {run['versions']['torch']} at commit {run['commit']}" for run in record["runs"].values()}
    parts = [
        f"## {record['hardware']}\n",
        f"With {' and '.join(sorted(runs))}. [The record](../bench/results/{stem}.json) has every contender's times "
        "and errors, forward alone too.\n",
    ]
    if "ops" in record or "transforms" in record:
        parts.append(_call_table(record))
    if "fresh" in record:
        parts += ["### Fresh shapes\n", _fresh_section(record, stem)]
    if "steps" in record:
        parts += ["### Training steps\n", _steps_table(record)]
    return parts


def write_page() -> None:
    (PAGE.parent / "images").mkdir(exist_ok=True)
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER + "\n"]
    for path in sorted(RESULTS.glob("*.json")):
        parts += _hardware_section(records.read(path), path.stem)
    PAGE.write_text("\n".join(parts))
