"""`freqdg` under torchrun, stopping at a given step, and leaving a digest of each process's weights and batch."""

import os
import sys
from pathlib import Path

from freqdg.cli import main
from freqdg.training.stepper import Stepper

real = Stepper.step


def step(self, number, batch):
    if number == int(sys.argv[1]):
        os._exit(9)
    losses = real(self, number, batch)
    weights = sum(p.detach().double().abs().sum().item() for p in self.method.parameters())
    folder = Path(sys.argv[sys.argv.index("--out") + 1]).parent
    (folder / f"rank{self.world.rank}").write_text(f"{weights} {batch.images.sum().item()}")
    return losses


Stepper.step = step
sys.exit(main(sys.argv[2:]))
