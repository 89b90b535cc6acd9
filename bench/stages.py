"""Running commands in order within a time budget, so that none outlives it or this process."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from bench import ROOT

OK, CUT_OFF = "ok", "cut off"
_SECONDS_TO_REPORT = 5  # an interrupted pytest still lists its failures
_SECONDS_OF_SLACK = 3  # starting and stopping processes must not push a stage out


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # what it is sure to get; it may also use what the others leave
    commands: Sequence[Sequence[str]]
    environment: Mapping[str, str] = field(default_factory=dict)
    essential: bool = False  # nothing after it can run without it, so it may take their time
    optional: bool = False  # being cut off is no failure


def _run(command: Sequence[str], deadline: float, log: Path, environment: Mapping[str, str]) -> str:
    # The guard kills the whole group once its input closes, which also happens if this process is killed outright.
    guard = ["sh", "-c", "trap '' INT; read line; kill -KILL 0"]
    with log.open("a") as file, subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as group:
        print("$", *command, file=file, flush=True)
        try:
            job = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file,
                process_group=group.pid,
            )  # fmt: skip
        except FileNotFoundError:
            return f"FAILED: there is no {command[0]}"
        try:
            return OK if job.wait(deadline - _SECONDS_TO_REPORT - time.monotonic()) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(group.pid, signal.SIGINT)
        try:
            job.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            job.kill()
            job.wait()
        return CUT_OFF


def run_stages(stages: Sequence[Stage], seconds: float, log: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Each stage's outcome. It stops before the first stage whose time is no longer there."""
    end, outcomes = time.monotonic() + seconds, {}
    for index, stage in enumerate(stages):
        began = time.monotonic()
        totals = accumulate(later.seconds for later in stages[index:])
        if not (fitting := [total for total in totals if total <= end - began + _SECONDS_OF_SLACK]):
            break
        deadline, outcome = end if stage.essential else end - (fitting[-1] - stage.seconds), OK
        for command in stage.commands:
            if outcome == OK:
                outcome = _run(command, deadline, log, {**environment, **stage.environment})
        outcomes[stage.name] = outcome
        print(f"{stage.name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
        if outcome != OK:
            print(*log.read_text(errors="replace").splitlines()[-25:], sep="\n", flush=True)
            if stage.essential:
                break
    return outcomes
