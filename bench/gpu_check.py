"""Everything that needs a GPU, offline, in stages of at most eight minutes that save as they go.

It uses the running Python's own packages and installs freqdg into build/gpu-check. The log and the benchmark's record
go to --out. A later call can run any stages, building first if need be.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from bench import ROOT

_STAGE_SECONDS = 480
_SITE = ROOT / "build" / "gpu-check"
_PYTHON = [sys.executable, "-P"]  # the installed package, not the checkout's folder of the same name
_SMALL = [
    *("tests/ops/test_tensors.py", "tests/ops/test_augment.py"),
    *("-k", "(non_finite and nan or nan_stays_in_its_plane) and not reference"),
]


def _stages(out: Path, rehearse: bool) -> dict[str, list[str]]:
    pytest = [*_PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath="]
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else []  # compiling is most of the time
    on_gpu = ["-m", "not large", "-k", "empty_batch"] if rehearse else ["-m", "gpu and not large"]
    bench = [*_PYTHON, "-m", "bench", "--results", str(out), *["--only", r"\[(16, 196, 32|1, 196, 64)\]"] * rehearse]

    def sanitizer(tool: str) -> list[str]:
        wrapper = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
        return [*wrapper * (not rehearse), *pytest, *_SMALL, *["-m", "gpu"] * (not rehearse)]

    def only(pattern: str) -> list[str]:
        return [] if rehearse else ["--only", pattern]

    return {
        "build": [
            *_PYTHON,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-build-isolation",
            "--no-deps",
            "--upgrade",
            "--target",
            str(_SITE),
            ".",
        ],
        "ops": [*pytest, *workers, *on_gpu, "tests/ops"],
        "modules": [*pytest, *workers, *on_gpu, "tests/nn"],
        "memcheck": sanitizer("memcheck"),
        "racecheck": sanitizer("racecheck"),
        "bench-float32": [*bench, "--stages", "ops", *only("float32|complex64")],
        "bench-bfloat16": [*bench, "--stages", "ops", *only("bfloat16")],
        "bench-transforms": [*bench, "--stages", "transforms"],
        "bench-scaling": [*bench, "--stages", "scaling"],
        "large": [*pytest, *(on_gpu if rehearse else ["-m", "gpu and large"]), "tests/ops/test_tensors.py"],
        # These two need the package's other requirements, timm among them.
        "training": [
            *pytest,
            *workers,
            *(["-k", "losses_agree"] if rehearse else on_gpu),
            "tests/training/test_loop.py",
        ],
        "bench-steps": [*bench, "--stages", "steps"],
    }


def _run(command: list[str], log: Path, environment: dict[str, str]) -> str:
    with log.open("a") as file:
        print("$", *command, file=file, flush=True)
        try:
            job = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        except FileNotFoundError:
            return f"FAILED: there is no {command[0]}"
        try:
            return "ok" if job.wait(_STAGE_SECONDS) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(_stages(ROOT, False))}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-results")
    parser.add_argument("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    args = parser.parse_args()
    out = args.out.resolve()
    stages = _stages(out, args.rehearse)
    if unknown := set(args.stages) - set(stages):
        parser.error(f"there is no stage {unknown.pop()!r}")
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if not args.rehearse and subprocess.call(probe, stderr=subprocess.DEVNULL):
        parser.error("PyTorch sees no GPU here; --rehearse tries the stages on the CPU")
    out.mkdir(parents=True, exist_ok=True)
    paths = [str(_SITE), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment |= {"FREQDG_NATIVE": "1", "FREQDG_CUDA": "1", "FREQDG_TEST_LARGE": "1"}
    chosen, failed = args.stages or list(stages), False
    for name in chosen if "build" in chosen or _SITE.exists() else ["build", *chosen]:
        if name == "build":
            shutil.rmtree(_SITE, ignore_errors=True)
        # Each tensor needs an allocation of its own, or memcheck cannot see past its end.
        extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        began, log = time.monotonic(), out / "gpu-check.log"
        outcome = _run(stages[name], log, environment | extra)
        print(f"{name}: {outcome} in {time.monotonic() - began:.0f} s", flush=True)
        if outcome != "ok":
            failed = True
            print(*log.read_text().splitlines()[-25:], sep="\n", flush=True)
            if name == "build":
                break
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
