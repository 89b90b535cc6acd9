"""Figures that need only a run's records, and a grid of images."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from freqdg.analysis.page import new_figure, side_by_side, spread
from freqdg.training.metrics import VALIDATION

_MOST_NUMBERED, _MOST_NAMED = 16, 70  # classes


def running_mean(values: Sequence[float], window: int) -> np.ndarray:
    """Of each value and those before it, `window` at most."""
    totals, ends = np.cumsum([0, *values]), np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (totals[ends] - totals[starts]) / (ends - starts)


def learning_curves(rows: Sequence[Mapping[str, float]], selected_step: int | None) -> Figure:
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        for name in row:
            series[name][row["step"]] = row[name]
    validation = series.pop(VALIDATION, {})
    sources = {name.partition("/")[2]: series.pop(name) for name in list(series) if name.startswith(f"{VALIDATION}/")}
    losses = {name: points for name, points in series.items() if name not in ("step", "learning_rate")}
    columns, window = side_by_side(min(len(losses) + 1, 4), 1.6), max(len(series["loss"]) // 25, 1)
    lines = len(losses) // columns + 1
    figure = new_figure(3.2 * columns, 2.6 * lines)
    for index, (name, points) in enumerate(losses.items(), 1):
        axes, steps, values = figure.add_subplot(lines, columns, index), list(points), list(points.values())
        axes.plot(steps, values, color="tab:blue", alpha=0.2, linewidth=0.6)
        axes.plot(steps, running_mean(values, window), color="tab:blue")
        axes.set(title=name.replace("_", " "), xlabel="step")
    axes = figure.add_subplot(lines, columns, len(losses) + 1, title="source validation, %", xlabel="step")
    axes.plot(list(validation), list(validation.values()), "o-", color="black")
    for name, points in sources.items():
        axes.plot(list(points), list(points.values()), linewidth=0.8, label=name)
    if selected_step is not None:
        axes.axvline(selected_step, color="grey", linestyle=":", label="selected")
    if sources or selected_step is not None:
        axes.legend(fontsize="x-small")
    return figure


def confusion_matrix(result: Mapping[str, Any], classes: Sequence[str]) -> Figure:
    counts, size = np.array(result["target_confusion"]), min(max(0.45 * len(classes), 4.5), 14)
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = new_figure(size + 1.5, size + 0.5)
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    axes.set_title(f"{result['target']}: {100 * counts.trace() / counts.sum():.1f}% of {counts.sum():,} images")
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.8)
    if len(classes) <= _MOST_NAMED:
        axes.set_xticks(range(len(classes)), classes, rotation=90)
        axes.set_yticks(range(len(classes)), classes)
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= _MOST_NUMBERED else ():
        axes.text(column, row, str(count), ha="center", va="center", color="w" if shares[row, column] > 55 else "k")
    return figure


def image_grid(title: str, columns: Sequence[str], rows: Mapping[str, Tensor]) -> Figure:
    """Each row is `[len(columns), 3, height, width]`, shown clipped to [0, 1]."""
    shown = spread(len(columns), side_by_side(len(columns), 0.75))
    columns, rows = [columns[i] for i in shown], {name: images[shown] for name, images in rows.items()}
    figure = new_figure(1.35 * len(shown) + 0.4, 1.35 * len(rows), 0.6, title)
    grid = figure.subplots(len(rows), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for line, (name, images) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(textwrap.fill(name, 12), fontsize="small")
        for axes, image in zip(line, images, strict=True):
            axes.imshow(image.clamp(0, 1).permute(1, 2, 0).cpu().numpy())
    for axes, name in zip(grid[0], columns, strict=True):
        axes.set_title(name, fontsize="small")
    return figure
