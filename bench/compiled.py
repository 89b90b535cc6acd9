"""What the Triton kernels compile to, without a GPU: registers, spills, shared memory, tensor-core instructions.

The real launchers run on meta tensors while each launch is turned into a compilation for the chosen chip.
Run it without TRITON_INTERPRET:  python -m bench.compiled --arch 90
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from freqdg.ops import dispatch

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # bytes that one block may ask for


@dataclass(frozen=True)
class Call:
    """An op at the shapes that its back ends see."""

    name: str
    module: str
    shapes: tuple[tuple[int, ...], ...]
    option: tuple[Any, ...] = ()
    complex: bool = False
    function: str = "forward"  # any other has no backward


def _filter(name: str, batch: int, height: int, width: int, channels: int = 1) -> Call:
    shapes = (batch, 1, height, width, channels), (1, height, width // 2 + 1, channels, 2)
    return Call(f"filter {name}", "spectral_filter", shapes)


def _projection(batch: int, n: int, rank: int, complex: bool = True) -> Call:
    name = f"projection {'complex' if complex else 'real'} [{batch}, 196, {n}]"
    return Call(name, "low_rank_project", ((batch, 196, n),), (rank,), complex)


def _bilinear(batch: int, channels: int, positions: int, classes: int = 0) -> Call:
    name = (
        f"classify [{batch}, {channels}, {positions}], {classes}"
        if classes
        else f"pool [{batch}, {channels}, {positions}]"
    )
    weight = [(classes, channels * channels)] if classes else []
    return Call(name, "bilinear", (*[(batch, channels, positions)] * 2, *weight), (1e-6,))


def _augmentations(batch: int, height: int, width: int) -> tuple[Call, Call]:
    images, field = (batch, 3, height, width), (batch, height, width // 2 + 1)
    return (
        Call(
            f"amplitude mix {list(images)}", "augment", (images, images, (batch,), (batch,)), function="amplitude_mix"
        ),
        Call(f"frequency noise {list(images)}", "augment", (images, field, field), (3,), function="frequency_noise"),
    )


USUAL = (
    _filter("[64, 196, 768]", 64, 196, 768),
    _filter("[256, 14, 14, 384]", 256, 14, 14, 384),
    _filter("[48, 3, 224, 224]", 144, 224, 224),
    *_augmentations(48, 224, 224),
    _projection(16, 32, 8),
    _projection(64, 64, 16),
    _bilinear(48, 512, 49),
    _bilinear(48, 512, 49, 7),
    _bilinear(48, 512, 49, 65),
    _bilinear(96, 2048, 49, 7),
)
# With USUAL, these reach every tile shape and warp count that the launchers choose from.
OTHERS = (
    _filter("[64, 196, 512]", 64, 196, 512),
    _filter("[64, 64, 128]", 64, 64, 128),
    _filter("[64, 7, 7, 512]", 64, 7, 7, 512),
    _filter("[64, 28, 28, 128]", 64, 28, 28, 128),
    _filter("[64, 56, 56, 64]", 64, 56, 56, 64),
    _filter("[8, 7, 7]", 8, 7, 7),
    _filter("[8, 16, 16]", 8, 16, 16),
    _filter("[8, 20, 62]", 8, 20, 62),
    *_augmentations(128, 32, 32),
    *_augmentations(3, 6, 40),
    _projection(16, 16, 4, complex=False),
    _projection(16, 32, 8, complex=False),
    _projection(16, 128, 32, complex=False),
    _projection(16, 128, 32),
    _bilinear(48, 64, 4, 10),
    _bilinear(48, 64, 4, 65),
    _bilinear(48, 64, 25, 10),
    _bilinear(8, 512, 196, 200),
)


@dataclass(frozen=True)
class Launch:
    call: str
    dtype: str
    direction: str
    kernel: str
    programs: int
    warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_core: dict[str, int]
    tensor_bytes: int  # of the tensors passed: each read or written at least once
    hazards: list[str]


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # kernels are cached per device

    def get_current_stream(self, device: int) -> int:
        return 0


@contextmanager
def _compiling(arch: int) -> Iterator[list[tuple[Any, int, int]]]:
    launches, run = [], JITFunction.run

    def compile_only(function: Any, *arguments: Any, grid: tuple[int], warmup: bool, **options: Any) -> None:
        size = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        launches.append((run(function, *arguments, grid=grid, warmup=True, **options), grid[0], size))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield launches


def _inspect(kernel: Any) -> tuple[int, int, dict[str, int]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    resources = dict(re.findall(r"(\w+):(\d+)", usage))
    counts = {name: kernel.asm["ptx"].count(f"\t{name}") for name in ("wgmma.mma_async", "mma.sync")}
    return int(resources["REG"]), int(resources["STACK"]), {name: n for name, n in counts.items() if n}


def _hazards(kernel: Any) -> list[str]:
    """Packed 16-bit integer instructions, which ptxas can miscompile, and the divisions of tensors that LLVM turns
    into them at some shapes: those by anything but a power of two."""
    source = kernel.asm["ttir"]
    constants = dict(re.findall(r"(%\S+) = arith.constant dense<(\d+)>", source))
    divisions = re.findall(r"arith\.((?:rem|div)[su]i) %\S+, (%\S+) : tensor", source)
    found = {name for name, divisor in divisions if int(constants.get(divisor, 0)).bit_count() != 1}
    return sorted(found | set(re.findall(r"\b[\w.]+\.[su]16x2", kernel.asm["ptx"])))


def compile_call(call: Call, dtype: torch.dtype, arch: int) -> Iterator[Launch]:
    module, count = dispatch.implementation("triton", call.module), len(call.shapes)
    dtypes = [torch.complex64 if call.complex else dtype, dtype if call.shapes[:1] == call.shapes[1:2] else None]
    dtypes += [torch.int64 if call.function == "amplitude_mix" else None, None]
    inputs = [torch.empty(shape, dtype=kind, device="meta") for shape, kind in zip(call.shapes, dtypes, strict=False)]
    with _compiling(arch) as forward:
        result = getattr(module, call.function)(*inputs, *call.option)
    outputs = result if isinstance(result, tuple) else (result,)
    kept = outputs if call.module == "bilinear" else outputs[1:]
    with _compiling(arch) as backward:
        if call.function == "forward":
            module.backward(outputs[0], *inputs, *kept, *call.option, [True] * count)
    for direction, launches in (("forward", forward), ("backward", backward)):
        for kernel, programs, size in launches:
            registers, spills, tensor_core = _inspect(kernel)
            yield Launch(
                call.name, str(dtype).removeprefix("torch."), direction, kernel.name, programs,
                kernel.metadata.num_warps, registers, spills, kernel.metadata.shared, tensor_core, size,
                _hazards(kernel),
            )  # fmt: skip


def compile_calls(calls: tuple[Call, ...], dtypes: list[torch.dtype], arch: int) -> Iterator[Launch]:
    for call in calls:
        for dtype in [torch.float32] if call.complex or call.module == "augment" else dtypes:
            yield from compile_call(call, dtype, arch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=SHARED_MEMORY, default=90)
    parser.add_argument(
        "--dtypes", nargs="+", default=["bfloat16", "float32"], choices=["bfloat16", "float32", "float16"]
    )
    parser.add_argument("--all", action="store_true", help="every launch configuration, not only the usual shapes")
    parser.add_argument("--only", default="", help="only calls whose name contains this")
    args = parser.parse_args()
    calls = tuple(call for call in (USUAL + OTHERS if args.all else USUAL) if args.only in call.name)
    for launch in compile_calls(calls, [getattr(torch, name) for name in args.dtypes], args.arch):
        print(json.dumps(asdict(launch)), flush=True)


if __name__ == "__main__":
    main()
