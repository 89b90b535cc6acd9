"""Calls that nobody tuned for, drawn from a seed with the shapes that real models have, against eager PyTorch."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from bench import cases
from freqdg.benchmark.ops import Row, measure, measure_case
from freqdg.benchmark.peers import EAGER, OURS, Contender
from freqdg.benchmark.transforms import TRANSFORMS, WINDOWED, measure_transform
from freqdg.nn import AdaptiveFourierFilter, BilinearClassifier, SpectralFilter
from freqdg.ops.record import Case
from freqdg.ops.verify import Comparer

_BATCHES = (1, 1, 2, 4, 8, 12, 16, 24, 32, 64, 128)
_TOKENS = (49, 50, 64, 77, 128, 144, 196, 197, 256, 257, 384, 512, 576, 577, 729, 784, 1024, 1370)
_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280)
_MAPS = (4, 7, 8, 10, 12, 13, 14, 16, 19, 20, 24, 28, 32, 38, 56, 64)
_CHANNELS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 576)
_IMAGES = ((28, 28), (32, 32), (64, 64), (96, 96), (112, 112), (128, 256), (224, 224), (227, 227), (240, 320))
_LARGE_IMAGES = ((256, 256), (299, 299), (384, 384), (480, 640), (512, 512), (720, 1280), (1024, 1024))
_STEPS, _VARIABLES = (20, 50, 96, 100, 192, 200, 336, 512, 720, 1024), (1, 7, 8, 21, 137, 321)
_VOLUMES = (
    (8, 14, 14),
    (8, 28, 28),
    (16, 16, 16),
    (16, 56, 56),
    (32, 32, 32),
    (20, 64, 64),
    (64, 64, 64),
    (96, 96, 96),
)
# So that a row takes seconds on two cores.
_MOST_ELEMENTS, _MOST_PRODUCTS = 1 << 22, 1 << 30

Job = Callable[[torch.device], Row]


def _filter(shape: tuple[int, ...], per_channel: bool) -> Case:
    mask = (*shape[1:2] * per_channel, shape[2], shape[3] // 2 + 1, 2)
    return Case("spectral_filter", (shape, mask), {"dim": (-2, -1)})


def _bilinear(draw: random.Random, batch: int, classes: int) -> Case:
    a, side = draw.choice(_CHANNELS), draw.choice(_MAPS[:12])
    b = draw.choice((a, a, draw.choice(_CHANNELS)))
    shapes = (batch, a, side, side), (batch, b, side, side)
    return Case("bilinear_classify", (*shapes, (classes, a * b))) if classes else Case("bilinear_pool", shapes)


def _projection(draw: random.Random, batch: int, sides: tuple[int, ...]) -> Case:
    dtype = draw.choice((torch.float32, torch.float32, torch.complex64))
    return Case("low_rank_project", ((batch, *sides),), {"rank": min(sides) // draw.choice((4, 8))}, dtype)


def _case(kind: str, draw: random.Random) -> Case:
    pick, batch = draw.choice, draw.choice(_BATCHES)
    side, channels, width, tokens = pick(_MAPS), pick(_CHANNELS), pick(_WIDTHS), pick(_TOKENS)
    long, short = pick((256, 512, 768, 1024, 3136, 4096, 16384)), pick((16, 32, 64, 128, 256, 512))
    return {
        "tokens": lambda: cases.tokens(batch, width, tokens),
        "grid": lambda: cases.grid(batch, channels, side),
        "maps": lambda: _filter((batch, channels, side, side), pick((True, True, False))),
        "images": lambda: _filter((batch, pick((1, 3, 3)), *pick(_IMAGES + _LARGE_IMAGES)), pick((True, False))),
        "sequences": lambda: cases.filter_on(8 * batch, pick(_STEPS), width, dim=1, shared=pick((True, False, False))),
        "series": lambda: cases.filter_on(
            8 * batch, pick(_VARIABLES), pick(_STEPS), dim=-1, shared=pick((True, False))
        ),
        "volumes": lambda: cases.filter_on(batch, pick((1, 3, *_CHANNELS[:6])), *pick(_VOLUMES), dim=(2, 3, 4)),
        "gains": lambda: cases.filter_on(batch, channels, side, side, gain=True),
        "modes": lambda: cases.filter_on(
            batch, pick(_CHANNELS[:7]), *[pick((32, 64, 85, 128))] * 2, modes=pick(((16, 8), (24, 12), (32, 16)))
        ),
        "sign root": lambda: replace(_bilinear(draw, batch, pick((0, 7, 200))), options={"sign_root": True}),
        "layer": lambda: cases.layer(batch, width, pick((49, 64, 144, 196, 256, 576)), pick((0, 1))),
        "matrices": lambda: _projection(draw, batch, (tokens, pick((8, 16, 24, 32, 48, 64, 96)))),
        "matrix": lambda: _projection(draw, 1, pick(((long, short), (short, long)))),
        "pool": lambda: _bilinear(draw, batch, 0),
        "classify": lambda: _bilinear(draw, batch, pick((2, 7, 10, 31, 65, 100, 200))),
    }[kind]()


def _is_quick(case: Case) -> bool:
    sizes = [math.prod(shape) for shape in case.shapes]
    products = sizes[0] * case.shapes[1][1] if case.op.startswith("bilinear") else 0
    return max(sizes) <= _MOST_ELEMENTS and products <= _MOST_PRODUCTS


def _module(case: Case) -> tuple[nn.Module, list[str]]:
    """The module that makes this call, and the names of the weights that it passes."""
    shape = case.shapes[0]
    if case.op == "adaptive_filter":
        return AdaptiveFourierFilter(shape[1], shape[2]), ["enhancement.down", "enhancement.up", "weight"]
    if case.op == "bilinear_classify":
        return BilinearClassifier(shape[1], case.shapes[1][1], case.shapes[2][0], bias=False), ["weight"]
    return SpectralFilter(shape[2:], shape[1], channels_first=True), ["weight"]


def measure_module(case: Case, channels_last: bool, device: torch.device) -> Row:
    (module, names), inputs = _module(case), case.inputs(device)
    data = len(inputs) - len(names)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    inputs[:data] = [x.detach().contiguous(memory_format=layout).requires_grad_() for x in inputs[:data]]
    for index, name in enumerate(names, data):
        owner, _, attribute = name.rpartition(".")
        inputs[index] = nn.Parameter(inputs[index])
        setattr(module.get_submodule(owner), attribute, inputs[index])
    comparer = Comparer.of(case, device, in_float64=True, inputs=inputs)
    grad: Tensor = comparer.grad  # type: ignore[assignment]
    comparer = replace(comparer, grad=grad.contiguous(memory_format=layout) if grad.ndim == 4 else grad)
    label = case.label.replace(case.op, type(module).__name__) + ", channels_last" * channels_last
    return measure(
        label, [Contender(OURS, lambda *x: module(*x[:data])), Contender(EAGER, case.plain)], comparer, False
    )


def _job(kind: str, draw: random.Random) -> Job | None:
    if kind in ("transform", "window"):
        shape = (draw.choice(_BATCHES[2:]), 3, *draw.choice(_IMAGES + _LARGE_IMAGES[:5]))
        job = partial(
            measure_transform, WINDOWED if kind == "window" else draw.choice(TRANSFORMS), shape=shape, thorough=False
        )
        return job if math.prod(shape) <= _MOST_ELEMENTS else None
    case = _case(kind.removesuffix(" module"), draw)
    if not _is_quick(case):
        return None
    if not kind.endswith("module"):
        return partial(measure_case, case, thorough=False)
    if case.options.get("prefix") or (case.op == "spectral_filter" and len(case.shapes[1]) == 3):
        return None
    return partial(measure_module, case, len(case.shapes[0]) == 4 and draw.random() < 0.7)


KINDS = (
    *("tokens", "grid", "maps", "images", "layer", "matrices", "matrix", "pool", "classify"),
    *("maps module", "layer module", "classify module", "transform"),
    *("sequences", "series", "volumes", "gains", "modes", "sign root", "window"),
)


def fresh_jobs(seed: int, each: int) -> Iterator[tuple[str, Job]]:
    """`each` of every kind."""
    for kind in KINDS:
        draw = random.Random(f"{seed} {kind}")
        jobs = filter(None, (_job(kind, draw) for _ in count()))
        yield from zip((f"{kind} {index}" for index in range(each)), jobs, strict=False)
