"""A figure's size and type: roomy on a screen, or to a paper's column. Its width is at most matplotlib's setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLUMN = 3.25  # inches, in a two-column paper
_SCREEN = 16.0
_in_print = ContextVar("in_print", default=False)


@contextmanager
def styled(width: float | None) -> Iterator[None]:
    """For drawing and saving. With a `width`, type is at its size in print, and stays text that can be searched."""
    style: dict[Any, Any] = {"text.parse_math": False, "figure.figsize": (width or _SCREEN, 1)}  # a class may be "$5"
    if width:
        style |= {"font.size": 7, "lines.linewidth": 1, "lines.markersize": 2.5, "axes.linewidth": 0.5}
        style |= {"axes.titlesize": "medium", "figure.titlesize": "medium", "pdf.fonttype": 42, "svg.fonttype": "none"}
    token = _in_print.set(bool(width))
    try:
        with matplotlib.rc_context(style):
            yield
    finally:
        _in_print.reset(token)


def in_print() -> bool:
    return _in_print.get()


def side_by_side(count: int, least: float) -> int:
    """How many of `count` panels fit across, at `least` inches each."""
    return max(min(count, int(matplotlib.rcParams["figure.figsize"][0] / least)), 1) if in_print() else count


def spread(count: int, shown: int) -> list[int]:
    """That many indices, evenly spaced from the first to the last."""
    return [round(index * (count - 1) / max(shown - 1, 1)) for index in range(shown)]


def new_figure(width: float, height: float, margin: float = 0, title: str | None = None) -> Figure:
    """In print it takes the page's width and keeps its shape. `margin` is height for text, which does not scale."""
    scale = matplotlib.rcParams["figure.figsize"][0] / width if in_print() else 1
    figure = Figure(figsize=(width * scale, height * scale + margin), layout="constrained")
    if title:
        figure.suptitle(title, wrap=True)
    return figure
