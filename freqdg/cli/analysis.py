"""`freqdg analyze`."""

from argparse import Namespace

from freqdg.analysis.overlay import sweep_figures
from freqdg.analysis.page import COLUMN, styled
from freqdg.analysis.run import run_figures
from freqdg.errors import UserError, printable
from freqdg.training.device import choose_device
from freqdg.training.run_folder import CONFIG


def analyze(args: Namespace) -> int:
    if args.images < 1:
        raise UserError(f"--images is {args.images}; it must be 1 or more")
    if args.width is not None and not 2 <= args.width <= 40:
        raise UserError(f"--width is {args.width}; it must be from 2 to 40 inches")
    run = args.run.expanduser()
    out = args.out or run / "analysis"
    is_sweep = not (run / CONFIG).exists() and any(run.rglob(CONFIG))
    figures = sweep_figures(run) if is_sweep else run_figures(run, args.data, args.images, choose_device(args.device))
    with styled(width := args.width or (None if args.format == "png" else COLUMN)):
        for name, figure in figures:
            out.mkdir(parents=True, exist_ok=True)
            figure.savefig(path := out / f"{name}.{args.format}", dpi=300 if width else 100)
            print(printable("  ".join(filter(None, [str(path), str(figure.get_label())]))), flush=True)
    return 0
