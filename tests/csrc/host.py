"""Builds csrc/cuda for the host, over host_block.h."""

import os
import subprocess
import sysconfig
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pybind11
from filelock import FileLock

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


def build(path, *arguments):
    """Once, for all of pytest's workers."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            flags = ["-std=c++17", "-Og", "-Wall", *(f"-I{folder}" for folder in (HERE, CSRC, CSRC / "cuda"))]
            sources = ["-x", "c++", CSRC / "shared/plan.cpp", *arguments]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", path], check=True)
    return path


@cache
def module(folder):
    flags = [
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
    ]
    path = build(folder / "_cuda.so", *sorted(CSRC.glob("cuda/*.cu")), CSRC / "cuda/bindings.cpp", *flags)
    spec = spec_from_file_location("_cuda", path)
    spec.loader.exec_module(loaded := module_from_spec(spec))
    return loaded
