"""Under torchrun: several runs from Python in one process group, each leaving a digest of each process's weights."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

import freqdg
from freqdg.training.stepper import Stepper
from freqdg.transforms import StandardAugmentation

data, root, rank, real = sys.argv[1], Path(sys.argv[2]), os.environ["RANK"], Stepper.step
usual = {"data": data, "target": "Art", "steps": 4, "evaluations": 1, "batch_size": 4, "image_size": 32}
usual |= {"pretrained": False, "device": "cpu", "precision": "float32"}
runs = {
    "convnext": {"method": "ffdi", "backbone": "convnext_atto"},
    "mobilenet": {"method": "ffdi", "backbone": "mobilenetv3_small_050"},
    "head-first": {"backbone": "digits_cnn", "optimizer": "adamw", "head_first": 0.5, "average_from": 0.5},
    "groupdro": {"method": "groupdro", "backbone": "digits_cnn", "group_rate": 1.0},
}


def step(self, number, batch):
    losses = real(self, number, batch)
    (root / f"{name}-rank{rank}").write_text(str(sum(p.double().abs().sum().item() for p in self.method.parameters())))
    return losses


StandardAugmentation.forward = lambda _, images: images  # so that one process sees the same batch as two
Stepper.step = step
dist.init_process_group("gloo")
for name, settings in runs.items():
    freqdg.train(out=root / name, **usual | settings)
dist.destroy_process_group()
if rank == "0":
    os.environ["WORLD_SIZE"], name = "1", "groupdro-alone"
    freqdg.train(out=root / name, **usual | runs["groupdro"])
