"""How far a run is, how fast it goes and how much memory it takes. A terminal gets a bar, and a log gets lines."""

import time
from collections import defaultdict
from typing import Any

from tqdm import tqdm

from freqdg.errors import printable
from freqdg.training.memory import MemoryGauge
from freqdg.training.world import World

_SECONDS_BETWEEN_LINES = 60


def say(world: World, message: str) -> None:
    if world.leads:
        with tqdm.external_write_mode():
            print(printable(message), flush=True)


class Tally:
    """What a run has done and spent, over all the times that it was resumed. `record` is a checkpoint's."""

    def __init__(self, record: dict[str, Any], batch_size: int, world: World) -> None:
        self.step, self.batch_size, self.gauge = record.get("step", 0), batch_size, MemoryGauge(world.device)
        self.timed_steps, self.timed_seconds = record.get("timed", (0, 0.0))
        self.peak_mib, self.began = record.get("peak_mib", 0), time.monotonic() - record.get("seconds", 0)
        self.backends = defaultdict(set, {op: set(names) for op, names in record.get("backends", {}).items()})

    def observe(self, op: str, backend: str) -> None:
        self.backends[op.removesuffix("_backward")].add(backend)

    def time(self, steps: int, seconds: float) -> None:
        self.timed_steps, self.timed_seconds = self.timed_steps + steps, self.timed_seconds + seconds

    def weigh(self) -> None:
        self.peak_mib = max(self.peak_mib, self.gauge.mib())

    @property
    def images_per_second(self) -> float | None:
        return round(self.timed_steps * self.batch_size / self.timed_seconds, 1) if self.timed_seconds else None

    def record(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seconds": time.monotonic() - self.began,
            "timed": (self.timed_steps, self.timed_seconds),
            "peak_mib": self.peak_mib,
            "backends": {op: sorted(names) for op, names in sorted(self.backends.items())},
        }


class Display:
    def __init__(self, tally: Tally, steps: int, world: World) -> None:
        self.tally, self.steps, self.world = tally, steps, world
        self.shown: dict[str, str] = {}
        self.last_line = time.monotonic()
        hidden = None if world.leads else True  # None: unless it is on a terminal
        self.bar = tqdm(desc="training", total=steps, initial=tally.step, unit="step", disable=hidden, mininterval=1)

    def update(self, loss: float, validation: float | None) -> None:
        self.shown["loss"] = f"{loss:.3f}"
        self.shown |= {} if validation is None else {"validation": f"{validation:.1f}%"}
        self.shown |= {"images/s": f"{rate:,.1f}"} if (rate := self.tally.images_per_second) else {}
        if not self.bar.disable:
            self.bar.set_postfix(self.shown, refresh=False)
            self.bar.update(self.tally.step - self.bar.n)
        elif validation is not None or time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            fields = ", ".join(f"{name} {value}" for name, value in self.shown.items())
            say(self.world, f"step {self.tally.step} of {self.steps}: {fields}")
            self.last_line = time.monotonic()

    def close(self) -> None:
        self.bar.close()
