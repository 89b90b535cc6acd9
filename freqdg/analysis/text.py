import io
from collections.abc import Sequence

import rich.box
import rich.console
import rich.table
import rich.text

from freqdg.errors import printable


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Never wrapped or cut. The first `left` columns are aligned left and the rest right."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(rich.text.Text(printable(name)), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*(rich.text.Text(printable(cell)) for cell in row))
    rich.console.Console(file=(out := io.StringIO()), width=10_000, color_system=None).print(table)
    return out.getvalue()


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    rule = ["---" if index < left else "---:" for index in range(len(header))]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, rule, *rows])


def inert(cell: str) -> str:
    """For CSV, where a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
