"""The GPU check's plan, and the runner behind it on stand-in commands."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench import ROOT, gpu_check, records, stages
from bench.stages import CUT_OFF, OK, Stage, run_stages

PLAN = gpu_check.stages(Path("out"), Path("scratch"), rehearse=False)


@pytest.mark.parametrize("builds_again", [False, True])
def test_three_commands_of_nine_minutes_hold_every_stage_even_if_each_takes_all_it_may(
    builds_again, monkeypatch, tmp_path
):
    now, finished = [0.0], {}

    def take_all_the_time(command, deadline, *_):
        now[0] = now[0] + PLAN[0].seconds if command in PLAN[0].commands else deadline
        return OK

    monkeypatch.setattr(stages, "_run", take_all_the_time)
    monkeypatch.setattr(stages.time, "monotonic", lambda: now[0])
    for _ in range(3):
        began = now[0]
        left = [stage for stage in PLAN if stage.name not in finished or (builds_again and stage.name == "build")]
        finished |= run_stages(left, 60 * gpu_check.MINUTES, tmp_path / "log", {})
        assert now[0] - began <= 540
    assert list(finished) == [stage.name for stage in PLAN]
    assert list(finished)[:5] == ["build", "check", "headline", "demo", "ops"]
    assert PLAN[0].seconds + PLAN[1].seconds <= 180


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_sanitizer_reaches_every_variant_of_the_cuda_solver_first(tool):
    (command,) = next(stage for stage in PLAN if stage.name == tool).commands
    assert command[:2] == ["compute-sanitizer", f"--tool={tool}"]
    arguments = command[command.index("pytest") + 1 : -1]
    listing = subprocess.check_output([sys.executable, "-m", "pytest", *arguments, "--co"], cwd=ROOT, text=True)
    assert all("test_the_solver" in line and "cuda-native" in line for line in listing.splitlines()[:6])


def test_it_carries_on_past_a_failure_and_says_what_was_cut_off_and_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_SECONDS_TO_REPORT", 0.1)
    plan = [
        Stage("fails", 0, [["false"], ["touch", str(tmp_path / "reached")]]),
        Stage("absent", 0, [["no-such-program"]]),
        Stage("passes", 0, [["true"]]),
        Stage("hangs", 0, [["sleep", "600"]]),
        Stage("too-long", 600, [["true"]]),
    ]
    outcomes = run_stages(plan, 3, tmp_path / "log", os.environ)
    assert list(outcomes.values()) == ["FAILED", "FAILED: there is no no-such-program", OK, CUT_OFF]
    assert not (tmp_path / "reached").exists()
    summary = 'Failed: fails, absent\nCut off: hangs\nLeft out: too-long\nGo on with: make gpu-check STAGES="too-long"'
    assert gpu_check.report(plan, outcomes) == (summary, False)


def test_the_stages_see_the_benchmarks_and_tests_but_the_checkout_hides_no_installed_package(tmp_path, monkeypatch):
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed" / "kernels.py").write_text("theirs = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    code = f"import bench, kernels, tests.bench; assert kernels.theirs and str(bench.ROOT) == {str(ROOT)!r}"
    stage, path = Stage("imports", 1, [[sys.executable, "-P", "-c", code]]), gpu_check.import_path(tmp_path)
    assert run_stages([stage], 60, tmp_path / "log", os.environ | {"PYTHONPATH": path}) == {"imports": OK}


def test_only_the_last_benchmark_stages_may_be_cut_off():
    verdicts = {stage.name: gpu_check.report(PLAN, {stage.name: CUT_OFF})[1] for stage in PLAN}
    assert verdicts == {name: name.startswith("bench") for name in verdicts}


def test_a_slow_build_takes_the_later_stages_time(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_SECONDS_TO_REPORT", 0)
    plan = [Stage("build", 0, [["sleep", "0.5"]], essential=True), Stage("later", 60, [["true"]])]
    assert run_stages(plan, 60, tmp_path / "log", os.environ)["build"] == OK


def test_a_stages_whole_family_dies_with_a_killed_runner(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # it ends for its reader once no writer is left
    family = ["sh", "-c", f"(echo started; exec sleep 120) > {pipe} & wait"]
    code = f"""import os, pathlib; from bench.stages import *
run_stages([Stage("family", 1, [{family}])], 600, pathlib.Path({str(tmp_path / "log")!r}), os.environ)"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as runner, pipe.open() as reader:
        assert reader.readline() == "started\n"
        runner.kill()
        began = time.monotonic()
        assert reader.read() == "" and time.monotonic() - began < 100


def test_a_partial_run_leaves_the_other_rows_with_their_own_limits(tmp_path):
    def measure(run, bandwidth, *names):
        rows = {name: {"run": run} for name in names}
        records.merge(tmp_path, {"hardware": "A Card", "runs": {run: {"bandwidth": bandwidth}}, "ops": rows})
        record = records.read(tmp_path / "a-card.json")
        assert record["runs"].keys() == {row["run"] for row in record["ops"].values()}
        return {name: record["runs"][row["run"]]["bandwidth"] for name, row in record["ops"].items()}

    measure("first", 40, "filter", "pool")
    assert measure("second", 80, "pool", "classify") == {"filter": 40, "pool": 80, "classify": 80}
    assert measure("third", 60, "filter") == {"filter": 60, "pool": 80, "classify": 80}
