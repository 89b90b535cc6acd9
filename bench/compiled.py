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
from dataclasses import asdict, dataclass, replace
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench import cases
from freqdg.ops.record import Case, Op
from freqdg.ops.running import run_backward, run_forward
from freqdg.ops.verify import results

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # bytes that one block may ask for


def _planes(batch: int, height: int, width: int) -> Case:
    return cases.tokens(batch, width, height)


def _augmentations(batch: int, height: int, width: int) -> tuple[Case, Case]:
    images, field = (batch, 3, height, width), (batch, height, width // 2 + 1)
    mix = Case("amplitude_mix", (images, images, (batch,), (batch,)))
    return mix, Case("frequency_noise", (images, field, field), {"radius": 3})


USUAL = (
    cases.tokens(64, 768),
    cases.grid(256, 384),
    cases.images(48),
    *_augmentations(48, 224, 224),
    cases.layer(16, 768),
    cases.projection(64, 64),
    cases.pool(48, 512),
    cases.classify(48, 512),
    cases.classify(48, 512, 65),
    cases.classify(96, 2048),
)
# With USUAL, these reach every tile shape and warp count that the launchers choose from.
OTHERS = (
    *(_planes(64, *plane) for plane in ((196, 512), (64, 128), (7, 7), (16, 16), (20, 62))),
    *(cases.grid(64, channels, side) for channels, side in ((512, 7), (128, 28), (64, 56))),
    *_augmentations(128, 32, 32),
    *_augmentations(3, 6, 40),
    *(cases.projection(16, width, torch.float32) for width in (16, 128)),
    cases.projection(16, 128),
    Case("low_rank_enhance", ((16, 197, 384), (384, 32), (32, 384)), {"rank": 8, "spectral": False, "prefix": 1}),
    cases.classify(48, 64, 10, side=2),
    cases.classify(48, 64, 65, side=2),
    cases.classify(48, 64, 10, side=5),
    cases.classify(8, 512, 200, side=14),
    *(cases.SEQUENCES, cases.SERIES),
    *(replace(case, options={"sign_root": True}) for case in (cases.pool(48, 512), cases.classify(48, 512))),
)

# These have each kernel's largest tiles, which decide whether it fits a smaller chip.
LARGEST = (
    *(cases.grid(256, 384), cases.grid(64, 128, 28), _augmentations(48, 224, 224)[1], _augmentations(128, 32, 32)[1]),
    *(cases.layer(16, 768), cases.projection(16, 128), cases.pool(48, 512), cases.classify(48, 512)),
    cases.classify(48, 64, 65, side=2),
)
KINDS = (
    *(cases.grid(256, 384), cases.layer(16, 768), cases.projection(16, 16, torch.float32), *_augmentations(3, 6, 40)),
    *(cases.pool(48, 512), cases.classify(48, 512)),
)
CALLS = {"usual": USUAL, "all": USUAL + OTHERS, "largest": LARGEST, "kinds": KINDS}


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
    resident: int  # programs that fit a multiprocessor at once
    repeated_tiles: int  # products whose warps cover more than their result, so that some compute the same tile
    constants: dict[str, int]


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
def _compiling(arch: int) -> Iterator[list[tuple[Any, int, int, dict[str, int]]]]:
    launches, run = [], JITFunction.run

    def compile_only(function: Any, *arguments: Any, grid: tuple[int], warmup: bool, **options: Any) -> None:
        size = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
        given = zip(function.params, arguments, strict=True)
        constants = {p.name: value for p, value in given if p.is_constexpr and isinstance(value, int)}
        launches.append((run(function, *arguments, grid=grid, warmup=True, **options), grid[0], size, constants))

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


def resident(registers: int, warps: int, shared_bytes: int, arch: int) -> int:
    """Registers go to a warp in eights, and each program costs another KiB of shared memory."""
    by_registers = 65536 // (32 * warps * 8 * -(-registers // 8))
    return min(by_registers, (SHARED_MEMORY[arch] + 1024) // (shared_bytes + 1024), 48 // warps)


def _repeated_tiles(kernel: Any) -> int:
    source, count = kernel.asm["ttgir"], 0
    layouts = re.findall(r"(#\w+) = #ttg.nvidia_mma<.*warpsPerCTA = (\[.*?\]).*instrShape = (\[.*?\])", source)
    # Where the last warp along each axis starts.
    covers = {name: [(w - 1) * n for w, n in zip(*map(json.loads, lists), strict=False)] for name, *lists in layouts}
    for shape, layout in re.findall(r"(?:tt.dot|warp_group_dot) .*-> tensor<([\dx]+)xf\d+, (#mma\d*)>", source):
        count += any(cover >= int(size) for cover, size in zip(covers[layout], shape.split("x"), strict=True))
    return count


class _OnTriton(TorchDispatchMode):
    """Gives the ops' meta tensors to the Triton launchers, and notes which direction each launch belongs to."""

    def __init__(self, op: Op, launches: list[Any]) -> None:
        super().__init__()
        self.op, self.launches, self.forward_launches = op, launches, 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if function.namespace == "freqdg" and function.name().endswith("_backward"):
            run_backward(self.op, "triton", tensors, arguments[len(tensors) : -2], [True] * len(self.op.inputs))
        elif function.namespace == "freqdg":
            run_forward(self.op, "triton", tensors, arguments[len(tensors) : -1])
            self.forward_launches = len(self.launches)
        return function(*arguments, **options or {})


def compile_case(case: Case, arch: int) -> Iterator[Launch]:
    grad = torch.empty_like(case(*case.ghosts()))
    with _compiling(arch) as launches, _OnTriton(case.record, launches) as mode:
        results(case, case.ghosts(), grad)
    for index, (kernel, programs, size, constants) in enumerate(launches):
        registers, spills, tensor_core = _inspect(kernel)
        direction = "forward" if index < mode.forward_launches else "backward"
        yield Launch(
            case.label, str(case.dtype).removeprefix("torch."), direction,
            kernel.name, programs, kernel.metadata.num_warps, registers, spills, kernel.metadata.shared, tensor_core,
            size, _hazards(kernel), resident(registers, kernel.metadata.num_warps, kernel.metadata.shared, arch),
            _repeated_tiles(kernel), constants,
        )  # fmt: skip


def compile_cases(chosen: list[Case], dtypes: list[torch.dtype], arch: int) -> Iterator[Launch]:
    for case in chosen:
        # The augmentations' products are float32 whatever the images are.
        for dtype in [case.dtype] if case.dtype.is_complex or not case.record.has_backward else dtypes:
            yield from compile_case(replace(case, dtype=dtype), arch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=SHARED_MEMORY, default=90)
    parser.add_argument(
        "--dtypes", nargs="+", default=["bfloat16", "float32"], choices=["bfloat16", "float32", "float16"]
    )
    parser.add_argument("--calls", choices=CALLS, default="usual")
    parser.add_argument("--only", default="", help="only calls whose name contains this")
    args = parser.parse_args()
    chosen = [case for case in CALLS[args.calls] if args.only in case.label]
    for launch in compile_cases(chosen, [getattr(torch, name) for name in args.dtypes], args.arch):
        print(json.dumps(asdict(launch)), flush=True)


if __name__ == "__main__":
    main()
