"""What the CUDA module compiled to, without a GPU: each launch's registers, spills and blocks on a multiprocessor.

The launches come from the module's own plans:  python -m bench.compiled_cuda
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from freqdg.kernels.definitions import NOISE, SLAB_ELEMENTS, TIE

from bench.compiled import resident
from freqdg.ops.cuda.launch import SOME, plan
from freqdg.ops.native import engine

_ARCH, _WARPS = 90, 8
# A launch's name, and a pattern for the role that its kernel's mangled name holds.
# The layer's width takes the smallest solver.
ROLES = {"down": "4Down", "along": "5Along", "across": "6Across", "up": "2Up", "narrow": "6Narrow", "widen": "5Widen"}
ROLES |= {"gram": "5CrossId", "solve": "5SolveILi2ELi2E", "rotate": "6RotateILb0", "rotate back": "6RotateILb1"}
ROLES |= {"cross": "5CrossIf", "gaps": "4Gaps", "turn": "4Turn"}
ROLES |= {"survey": "6Survey", "arrange": "7Arrange", "normalise": "9Normalise", "add": "9AddPieces"}
ROLES |= {"input grads": r"9InputGradILi0ELNS\w+9PrecisionE0E"}
_PASSES = ("sums", "feature", "slopes", "weight grad")  # over the bilinear feature
ROLES |= {name: rf"4PassE{index}ELNS\w+9PrecisionE0ELb0" for index, name in enumerate(_PASSES)}


@cache
def _dump(flag: str) -> str:
    tool, module = Path(import_module("triton").knobs.nvidia.cuobjdump.path), engine.load("_cuda")
    if isinstance(module, str):
        raise SystemExit(module)
    command = [tool, flag, "-arch", f"sm_{_ARCH}", module.__file__]
    return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(tool.parent)})  # type: ignore[arg-type]


def _plans() -> Iterator[tuple[str, str, list[tuple[str, int, int]]]]:
    for direction, grad in (("forward", 0), ("backward", SOME)):
        for shape in ((64, 1, 196, 1, 768, 1), (144, 1, 224, 1, 224, 1)):
            yield (
                f"spectral_filter {list(shape)}",
                direction,
                plan("spectral_filter", 0, *shape, SOME, grad, SOME, SOME, grad)[1],
            )
        fields = (0, 16, 0, 196, 768, 32, 2, 8, 0, SOME, grad, *[SOME] * 8, *[grad] * 3, TIE, NOISE)
        yield "adaptive_filter [16, 196, 768]", direction, plan("layer", *fields)[1]
        fields = (
            0,
            0,
            48,
            512,
            512,
            49,
            7,
            False,
            False,
            False,
            SOME,
            SOME,
            grad,
            *[SOME] * 3,
            *[grad] * 3,
            1e-6,
            SLAB_ELEMENTS,
        )
        yield "bilinear_classify [48, 512, 7, 7]", direction, plan("bilinear", *fields)[1]


def launches() -> Iterator[dict[str, Any]]:
    kernels = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _dump("-res-usage"))
    for call, direction, planned in _plans():
        for name, blocks, shared in planned:
            ((registers, stack),) = [(int(r), int(s)) for kernel, r, s in kernels if re.search(ROLES[name], kernel)]
            yield {
                **{"call": call, "direction": direction, "kernel": name, "programs": blocks, "registers": registers},
                **{
                    "spill_bytes": stack,
                    "shared_bytes": shared,
                    "resident": resident(registers, _WARPS, shared, _ARCH),
                },
            }


def jacobi_rounds() -> Iterator[list[str]]:
    """Each solver's round, as instructions: the shortest loop that has a barrier and a float32 root."""
    for function in _dump("-sass").split("Function : "):
        if re.match(r"\S*5SolveIL", function):
            code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", function)]
            jumps = [(int(found[1], 16), at) for at, text in code if (found := re.search(r"BRA.* 0x(\w+)", text))]
            loops = ([text for at, text in code if first <= at <= last] for first, last in jumps)
            yield min((loop for loop in loops if all(op in str(loop) for op in ("BAR.", "MUFU.RSQ "))), key=len)


if __name__ == "__main__":
    print(*map(json.dumps, launches()), sep="\n")
