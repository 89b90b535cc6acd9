"""`freqdg report`."""

from argparse import Namespace

from freqdg.analysis.render import render
from freqdg.analysis.report import build_tables
from freqdg.errors import printable


def report(args: Namespace) -> int:
    metric = "validation_accuracy" if args.validation else "last_accuracy" if args.last else "accuracy"
    print(printable(render(build_tables(args.folders, metric), args.format)), end="")
    return 0
