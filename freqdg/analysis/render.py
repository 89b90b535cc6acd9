"""A table as text for a terminal, Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from freqdg.analysis.report import Cell, Table
from freqdg.analysis.text import inert, markdown_table, text_table

_PICKS = ("search", "target", "seed", "trials", "picked on source validation")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def _shown(cell: Cell, plus_minus: str) -> str:
    if cell.mean is None:
        return "missing" if cell.planned else "–"
    spread = "" if cell.deviation is None else f" {plus_minus} {cell.deviation:.1f}"
    partial = f" ({len(cell.values)} of {cell.planned})" if len(cell.values) < cell.planned else ""
    return f"{cell.mean:.1f}{spread}{partial}"


def _grid(table: Table, escape: Callable[[str], str], plus_minus: str = "±") -> list[list[str]]:
    header = [escape(name) for name in (table.title, *table.columns)]
    return [header, *([escape(label), *(_shown(c, plus_minus) for c in cells)] for label, cells in table.rows.items())]


def _terminal(table: Table) -> str:
    header, *rows = _grid(table, str)
    return text_table(header, rows) + ("\n" + text_table(_PICKS, table.picks, len(_PICKS)) if table.picks else "")


def _markdown(table: Table) -> str:
    def escape(name: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", name)

    (header, *rows), picks = _grid(table, escape), [list(map(escape, pick)) for pick in table.picks]
    return markdown_table(header, rows) + ("\n" + markdown_table(_PICKS, picks, len(_PICKS)) if picks else "")


def _latex(table: Table) -> str:
    """For booktabs. Where rows compete, each column's best mean is bold, as is any that rounds to the same."""
    header, *rows = _grid(table, lambda name: name.translate(str.maketrans(_LATEX)), r"$\pm$")
    for column, cells in enumerate(zip(*table.rows.values(), strict=True), 1):
        means = {row: round(cell.mean, 1) for row, cell in enumerate(cells) if cell.mean is not None}
        for row in (row for row, mean in means.items() if len(means) > 1 and mean == max(means.values())):
            rows[row][column] = re.sub(r"^\S+", r"\\textbf{\g<0>}", rows[row][column])
    first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
    opening = rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}"
    return "\n".join([opening, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}", ""])


def _csv(tables: Sequence[Table]) -> str:
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerow(["data", "variant", "target", "mean", "deviation", "seeds", "planned_seeds"])
    for table in tables:
        for label, cells in table.rows.items():
            for column, cell in zip(table.columns, cells, strict=True):
                numbers = ["" if value is None else round(value, 4) for value in (cell.mean, cell.deviation)]
                writer.writerow([*map(inert, (table.title, label, column)), *numbers, len(cell.values), cell.planned])
    return out.getvalue()


def render(tables: Sequence[Table], style: str) -> str:
    if style == "csv":
        return _csv(tables)
    return "\n".join(map({"terminal": _terminal, "markdown": _markdown, "latex": _latex}[style], tables))
