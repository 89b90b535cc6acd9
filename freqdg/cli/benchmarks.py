"""`freqdg bench`."""

import inspect
import json
import warnings
from argparse import Namespace
from functools import reduce
from typing import Any

import torch

from freqdg.analysis.text import text_table
from freqdg.benchmark.ops import Row, measure_case
from freqdg.benchmark.peers import OURS
from freqdg.benchmark.transforms import NOISE, TRANSFORMS, measure_noise, measure_transform
from freqdg.errors import UserError, blamed_on
from freqdg.ops.record import OPS, Case, multiplies
from freqdg.training.device import choose_device, device_name
from freqdg.training.memory import freed_memory_kept
from freqdg.training.settings import combined, load_config, parse_setting

NAMES = (*(name for name, op in OPS.items() if op.call_on), *TRANSFORMS, NOISE)


def _case(name: str, shape: tuple[int, ...], dtype: torch.dtype, keywords: dict[str, Any]) -> Case:
    call_on: Any = OPS[name].call_on
    known = [key for key in list(inspect.signature(call_on).parameters)[1:] if key != "masked"]
    if unknown := keywords.keys() - known:
        raise UserError(f"{name} has no {min(unknown)!r}; --set takes {', '.join(known)}")
    with blamed_on(f"{name} cannot take {list(shape)} in {str(dtype).removeprefix('torch.')}"):
        shapes, options = call_on(shape, **keywords)
        case = Case(name, shapes, options, dtype)
        case(*case.ghosts())
    return case


def _op_row(args: Namespace, keywords: dict[str, Any], device: torch.device) -> Row:
    if args.op not in NAMES:
        raise UserError(f"there is no op {args.op!r}; choose from: {', '.join(NAMES)}")
    if not args.shape or min(args.shape) < 1:
        raise UserError("--shape must give the first input's lengths, each 1 or more, such as --shape 16 196 768")
    shape, dtype, peers = tuple(args.shape), getattr(torch, args.dtype or "float32"), not args.no_compile
    if args.op in OPS:
        row = measure_case(_case(args.op, shape, dtype, keywords), device, thorough=True, compiled=peers)
        return row | {"widened": not multiplies(dtype, device)}
    if len(shape) != 4 or keywords or dtype != torch.float32 or (args.op in ("AmplitudeMix", NOISE) and shape[0] < 2):
        axes = "B H W C" if args.op == NOISE else "B C H W"
        raise UserError(f"{args.op} is timed on a float32 batch, --shape {axes}, and takes no --set")
    return (
        measure_noise(device, shape) if args.op == NOISE else measure_transform(args.op, device, shape, compiled=peers)
    )


def _op_table(row: Row) -> str:
    ms = {name: times[1] for name, times in row["both"]["ms"].items()}
    parts = (
        {"forward ms": row["forward"]["ms"], "with backward": row["both"]["ms"]}
        if "forward" in row
        else {"ms": row["both"]["ms"]}
    )
    parts |= {"as a graph": row["both"]["graph_ms"]} if "graph_ms" in row["both"] else {}
    lines = [
        [
            name,
            *(f"{times[name][1]:,.2f}" for times in parts.values()),
            f"{ms[name] / ms[OURS]:.1f}x",
            f"{row['errors'][name][0]:.0e}",
            f"{row['errors'][name][1]:.0e}" if "forward" in row else "–",
            f"{row['peak_mib'][name]:,.1f}",
        ]
        for name in ms
    ]
    header = ["", *parts, "time over freqdg's", "error", "of gradients", "peak MiB"]
    route = f"took its {row['backend']} back end" if row["backend"] else "ran in plain PyTorch"
    notes = [f"freqdg {route}. Times are medians, and errors are against float64."]
    notes += [f"Left out {name}: {why}" for name, why in row["excluded"].items()]
    notes += ["This processor has no products in that dtype, so eager PyTorch ran in float32."] * row.get("widened", 0)
    return text_table(header, lines) + "\n".join(notes)


def _step_row(args: Namespace, settings: dict[str, Any], device: torch.device) -> Row:
    from freqdg.benchmark.steps import measure_step

    if args.shape or args.dtype:
        raise UserError("a recipe's step is changed with --set, such as batch_size, image_size or precision")
    config = load_config(args.recipe, settings)
    batch = config.batch_size or 3 * (config.domain_batch_size or 16)
    row = measure_step(
        f"{config.method} on {config.backbone}, {config.image_size} px", args.recipe, batch, settings, device, 10
    )
    return row | {"images_per_second": {name: round(1e3 * batch / ms[1], 1) for name, ms in row["both"]["ms"].items()}}


def _step_table(row: Row) -> str:
    ms, rates = row["both"]["ms"], row["images_per_second"]
    lines = [[name, f"{rates[name]:,.1f}", f"{ms[name][1]:,.1f}", f"{ms[name][1] / ms[OURS][1]:.2f}x"] for name in ms]
    note = f"Whole steps of {row['batch']} random images, from augmentation to optimiser, with random weights."
    return text_table(["", "images a second", "ms a step", "time over freqdg's"], lines) + note


def bench(args: Namespace) -> int:
    if bool(args.op) == bool(args.recipe):
        raise UserError("name an op with its --shape, or a --recipe")
    device = choose_device(args.device)
    keywords: dict[str, Any] = reduce(combined, map(parse_setting, args.set), {})
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    with freed_memory_kept():  # for every contender, or page faults would slow those that allocate most
        row = (_op_row if args.op else _step_row)(args, keywords, device)
    hardware = device_name(device) + f", {torch.get_num_threads()} threads" * (device.type == "cpu")
    table = f"{row['case']}, {row['dtype']}, on {hardware}\n\n{(_op_table if args.op else _step_table)(row)}"
    print(json.dumps(row | {"hardware": hardware}, indent=2) if args.json else table)
    return 0
