"""`freqdg analyze`."""

from argparse import Namespace

import matplotlib

from freqdg.analysis.run import run_figures
from freqdg.errors import UserError, printable
from freqdg.training.device import choose_device


def analyze(args: Namespace) -> int:
    if args.images < 1:
        raise UserError(f"--images is {args.images}; it must be 1 or more")
    run = args.run.expanduser()
    out = args.out or run / "analysis"
    with matplotlib.rc_context({"text.parse_math": False}):  # a class may be called "$5"
        for name, figure in run_figures(run, args.data, args.images, choose_device(args.device)):
            out.mkdir(parents=True, exist_ok=True)
            figure.savefig(path := out / f"{name}.png", dpi=100)
            print(printable(str(path)), flush=True)
    return 0
