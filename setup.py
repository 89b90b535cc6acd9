"""Builds the native modules by driving CMakeLists.txt. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def switch(name: str, default: str) -> str:
    value = os.environ.get(name) or default
    states = {"1": "ON", "0": "OFF", "auto": "AUTO"}
    if value not in states:
        raise SystemExit(f"{name} is {value!r}; it takes 1, 0 or auto")
    return states[value]


def has_compiler() -> bool:
    """The kernels use GCC's vector types, which Clang shares and MSVC lacks."""
    command = (os.environ.get("CXX") or "c++").split()[0]
    return os.name == "posix" and shutil.which(command) is not None


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        build = ROOT / "build" / "cmake"  # editable installs too, so that a compiler cache sees the same relative paths
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", str(build)),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={build}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DFREQDG_CUDA={switch('FREQDG_CUDA', 'auto')}",
            f"-DFREQDG_SANITIZE={switch('FREQDG_SANITIZE', '0')}",
        ]
        # The build tools may sit in an environment that was never activated.
        environment = {**os.environ, "PATH": os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])}
        for stale in build.glob("*.so"):
            stale.unlink()
        subprocess.run(configure, check=True, env=environment)
        subprocess.run(["cmake", "--build", str(build)], check=True, env=environment)
        for extension in list(self.extensions):
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if (build / target.name).exists():
                shutil.copy2(build / target.name, target)
            else:
                self.extensions.remove(extension)


native = switch("FREQDG_NATIVE", "auto")
if native == "ON" or (native == "AUTO" and has_compiler()):
    modules = [Extension("freqdg._cpu", sources=[]), Extension("freqdg._cuda", sources=[])]
else:
    modules = []
    print("freqdg: building without the native kernels", file=sys.stderr)

setup(ext_modules=modules, cmdclass={"build_ext": CMakeBuild})
