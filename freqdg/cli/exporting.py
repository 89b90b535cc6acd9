"""`freqdg export`."""

from argparse import Namespace

from freqdg.errors import UserError, printable
from freqdg.training.export import export_run


def export(args: Namespace) -> int:
    out = args.out.expanduser()
    if (kind := args.format or out.suffix[1:].lower()) not in ("onnx", "pt2"):
        raise UserError(f"{out.name} does not end in .onnx or .pt2, so name its --format")
    if out.suffix == ".safetensors":
        raise UserError(f"{out} could be a run's own weights; end --out in .{kind}")
    error = export_run(args.run, kind, out)
    print(printable(f"Wrote {out}: its logits are within {error:.0e} of the model's"))
    return 0
