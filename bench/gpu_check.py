"""Everything that needs a GPU, offline, most valuable first: at most three commands of nine minutes.

It uses the running Python's own packages, and installs freqdg and any wheels in build/wheels into build/gpu-check. The
log and the benchmark's record go to --out. Each command ends by saying what it left out, and how to go on.
"""

import argparse
import hashlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from bench import ROOT
from bench.stages import CUT_OFF, OK, Stage, run_stages

MINUTES = 9
_SITE, _WHEELS = ROOT / "build" / "gpu-check", ROOT / "build" / "wheels"
_STAMP = _SITE / "source-digest"
_PYTHON = [sys.executable, "-P"]  # the installed package, not the checkout's folder of the same name
# Says what is missing before a stage has spent its time. Only training needs these.
_REQUIREMENTS = """
import importlib.util, sys
names = "pydantic", "bs4", "psutil", "timm", "torchvision", "sklearn"
missing = [name for name in names if not importlib.util.find_spec(name)]
sys.exit(f"Missing: {', '.join(missing)}. Bring it with `make gpu-wheels PACKAGES=...`" if missing else 0)
"""


def stages(out: Path, scratch: Path, rehearse: bool) -> list[Stage]:
    """The first four fill a command. The next four, and the rest, each fill one that has to build again."""

    def either(on_gpu: list[str], in_rehearsal: list[str]) -> list[str]:
        return in_rehearsal if rehearse else on_gpu

    def pytest(marks: str, little: str, *paths: str) -> list[str]:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath="]
        chosen = either(["-m", f"gpu and {marks}"], ["-m", "not gpu and not large", "-k", f"{little} and not triton"])
        return [*_PYTHON, "-m", "pytest", *options, *chosen, *paths]

    def sanitizer(tool: str) -> list[str]:
        wrapper = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--target-processes=application-only"]
        return [*either(wrapper, []), *pytest("sanitized", "test", "tests/ops/test_sanitized.py"), "-vv"]

    def bench(stage: str, little: str, rows: str = "all") -> list[str]:
        chosen = ["--stages", stage, "--rows", rows, "--only", little if rehearse else ""]
        return [*_PYTHON, "-m", "bench", "--results", str(out), *chosen]

    def warm(what: str, seconds: int) -> list[str]:
        return [*_PYTHON, "-m", "bench.warm", what, *either(["--seconds", str(seconds)], ["--first", "1"])]

    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else []  # compiling is most of the time
    install = [*_PYTHON, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--no-compile"]
    build = [*install, "--target", str(_SITE), ".", *map(str, sorted(_WHEELS.glob("*.whl")))]
    freqdg, can_train = [*_PYTHON, "-m", "freqdg"], [*_PYTHON, "-c", _REQUIREMENTS]
    train = [*freqdg, "train", "--method", "ffdi", "--out", str(scratch / "run"), *either([], ["--steps", "10"])]
    training_tests = pytest("not large", "losses_agree", *workers, "tests/training/test_loop.py")
    fresh = ["--seed", str(random.randrange(10_000)), "--each", "4"]
    return [
        Stage("build", 80, [build], essential=True),
        Stage("check", 100, [warm("check", 45), [*freqdg, "check"]]),
        Stage("headline", 270, [warm("headline", 70), bench("ops", r"196, 32\]", "headline")]),
        Stage("demo", 90, [can_train, train]),
        Stage("ops", 200, [pytest("not large", "empty_batch", *workers, "tests/csrc", "tests/ops")]),
        Stage("modules", 40, [pytest("not large", "test", *workers, "tests/nn")]),
        # Each tensor needs an allocation of its own, or memcheck cannot see past its end.
        Stage("memcheck", 110, [sanitizer("memcheck")], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        Stage("racecheck", 110, [sanitizer("racecheck")]),
        Stage("training", 120, [can_train, training_tests]),
        Stage("large", 50, [pytest("large", "empty_batch", "tests/ops/test_tensors.py")], {"FREQDG_TEST_LARGE": "1"}),
        Stage("bench-steps", 90, [can_train, bench("steps", "FFDI")], optional=True),
        Stage("bench-ops", 110, [warm("others", 70), bench("ops", "224.*float32", "others")], optional=True),
        Stage("bench-transforms", 45, [bench("transforms", "split")], optional=True),
        Stage(
            "bench-fresh", 45, [[*warm("fresh", 60), *fresh], [*bench("fresh", "matrices 0"), *fresh]], optional=True
        ),
    ]


def import_path(scratch: Path) -> str:
    """Not the whole checkout: its `kernels` would hide Hugging Face's package, whose hook setuptools loads."""
    for name in ("bench", "tests"):
        (scratch / name).symlink_to(ROOT / name)
    return os.pathsep.join([str(_SITE), str(scratch), *filter(None, [os.environ.get("PYTHONPATH")])])


def _architecture() -> str:
    """The GPU's, such as "90", or nothing. Building for it alone saves time."""
    code = "import torch; print(*torch.cuda.get_device_capability(), sep='')"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()


def _source_digest() -> str:
    files = [ROOT / name for name in ("pyproject.toml", "setup.py", "CMakeLists.txt")] + sorted(_WHEELS.glob("*.whl"))
    for folder in ("csrc", "freqdg", "kernels"):
        files += sorted(path for path in (ROOT / folder).rglob("*.*") if path.suffix not in (".pyc", ".so"))
    return hashlib.sha256(b"".join([sys.executable.encode(), *(path.read_bytes() for path in files)])).hexdigest()


def report(chosen: list[Stage], outcomes: dict[str, str]) -> tuple[str, bool]:
    """What failed and what was left out, and whether the command passed."""
    cut = [stage for stage in chosen if outcomes.get(stage.name) == CUT_OFF]
    groups = {
        "Failed": [name for name, outcome in outcomes.items() if outcome not in (OK, CUT_OFF)],
        "Cut off": [stage.name for stage in cut],
        "Left out": [stage.name for stage in chosen if stage.name not in outcomes],
    }
    lines = [f"{title}: {', '.join(names)}" for title, names in groups.items() if names] or ["Every stage passed."]
    if groups["Left out"]:
        lines.append(f'Go on with: make gpu-check STAGES="{" ".join(groups["Left out"])}"')
    return "\n".join(lines), bool(outcomes) and not groups["Failed"] and all(stage.optional for stage in cut)


def main() -> int:
    names = [stage.name for stage in stages(ROOT, ROOT, False)]
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--minutes", type=float, help=f"for this command (default: {MINUTES})")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-results")
    parser.add_argument("--rehearse", action="store_true", help="run a little of each stage on the CPU, unhurried")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"there is no stage {unknown.pop()!r}; they are {', '.join(names)}")
    if not (architecture := "90" if args.rehearse else _architecture()):
        parser.error("PyTorch sees no GPU here; --rehearse tries the stages on the CPU")

    digest, wanted, out = _source_digest(), set(args.stages or names), args.out.resolve()
    if "build" in wanted or not _STAMP.exists() or _STAMP.read_text() != digest:
        wanted.add("build")
        shutil.rmtree(_SITE, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment |= {"FREQDG_NATIVE": "1", "FREQDG_CUDA": "1", "CUDAARCHS": architecture, "FREQDG_TEST_LIVE": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}
    log, seconds = out / "gpu-check.log", 60 * (args.minutes or (60 if args.rehearse else MINUTES))
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [stage for stage in stages(out, Path(scratch), args.rehearse) if stage.name in wanted]
        outcomes = run_stages(chosen, seconds, log, environment | {"PYTHONPATH": import_path(Path(scratch))})
    if outcomes.get("build") == OK:
        _STAMP.write_text(digest)
    summary, passed = report(chosen, outcomes)
    print(summary)
    with log.open("a") as file:
        print(summary, file=file)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
