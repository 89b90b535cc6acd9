"""Many runs' curves on one plot: a colour for each variant, a faint line for each seed, and their mean."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from freqdg.analysis.figures import running_mean
from freqdg.analysis.page import new_figure
from freqdg.analysis.runs import Run, by_data, find_runs, labels
from freqdg.errors import UserError
from freqdg.training.metrics import VALIDATION, read_rows
from freqdg.training.plan import slug

Curve = dict[float, float]


def _curves(run: Run) -> tuple[Curve, Curve]:
    """Cross-entropy, since the methods' whole losses do not compare, and source validation."""
    rows = read_rows(run.folder)
    errors = {row["step"]: row.get("cross_entropy", row["loss"]) for row in rows if "loss" in row}
    smooth = running_mean(list(errors.values()), max(run.description["steps"] // 25, 1))
    return dict(zip(errors, smooth, strict=True)), {row["step"]: row[VALIDATION] for row in rows if VALIDATION in row}


def _overlaid(title: str, variants: Mapping[str, Sequence[tuple[Curve, Curve]]]) -> Figure:
    figure = new_figure(6.5, 6.5, 0.3 + 0.15 * len(variants), title)
    panels, handles = figure.subplots(2, sharex=True), []
    panels[0].set(ylabel="cross-entropy"), panels[1].set(ylabel="source validation, %", xlabel="step")
    for index, (label, runs) in enumerate(variants.items()):
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
        for axes, curves, marker in zip(panels, zip(*runs, strict=True), ("", "o"), strict=True):
            for curve in curves:
                axes.plot(list(curve), list(curve.values()), alpha=0.3, linewidth=0.5, **style)
            steps = sorted(set.intersection(*map(set, curves)))
            mean = np.mean([[curve[step] for step in steps] for curve in curves], 0)
            (line,) = axes.plot(steps, mean, marker=marker, label=label, **style)
        handles.append(line)
    figure.legend(handles=handles, loc="outside lower center", frameon=False)
    return figure


def sweep_figures(root: Path) -> Iterator[tuple[str, Figure]]:
    """One for each data set and choice of targets. A search's trials are drawn as its seeds are."""
    groups: dict[tuple[str, str], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for data, runs in by_data(run for run in find_runs([root]) if read_rows(run.folder)).items():
        for run in runs:
            groups[data, ", ".join(run.targets)][run.variant].append(run)
    if not groups:
        raise UserError(f"no run in {root} has logged a step yet")
    for (data, targets), variants in groups.items():
        named = sorted((label, variant) for variant, label in labels(variants).items())
        curves = {label: list(map(_curves, variants[variant])) for label, variant in named}
        title = f"{data}, " + (f"leaving out {targets}" if targets else "with no target")
        yield slug(f"curves-{data}-{targets}"), _overlaid(title, curves)
