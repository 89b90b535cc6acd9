"""The published FFDI recipe, step by step beside a second implementation that shares no code with freqdg."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from freqdg.data.store import Batch
from freqdg.training.assembly import build_method
from freqdg.training.methods.base import Task
from freqdg.training.settings import load_config
from freqdg.training.stepper import Stepper
from freqdg.training.world import World

BANDS = ("high", "low")


def each_band(make):
    return nn.ModuleDict({band: make() for band in BANDS})


class PlainFfdi(nn.Module):
    """From docs/methods.md."""

    def __init__(self):
        super().__init__()
        self.extractor = torchvision.models.resnet18()
        del self.extractor.avgpool, self.extractor.fc
        self.disentanglers = each_band(
            lambda: nn.Sequential(nn.Conv2d(512, 512, 3, padding=1, bias=False), nn.BatchNorm2d(512), nn.ReLU())
        )
        self.classifier, self.auxiliary = nn.Linear(512 * 512, 7), each_band(lambda: nn.Linear(512, 7))
        self.decoders = each_band(
            lambda: nn.Sequential(nn.Conv2d(512, 128, 1), nn.ReLU(), nn.Conv2d(128, 768, 3, padding=1))
        )

    def forward(self, images, labels):
        size = images.shape[-1]
        inside = torch.fft.fftfreq(size, 1 / size).round().abs() <= 25 * size / 224
        low = torch.fft.ifft2(torch.fft.fft2(images) * (inside[:, None] & inside)).real
        shared = nn.Sequential(*self.extractor.children())(images)
        features = {band: self.disentanglers[band](shared) for band in BANDS}
        outer = torch.einsum("bihw,bjhw->bij", features["high"], features["low"]).flatten(1) / shared[0, 0].numel()
        loss = F.cross_entropy(self.classifier(16 * F.normalize(outer / (outer + 1e-6).sqrt())), labels)
        for band, target in (("high", images - low), ("low", low)):
            drawn = F.pixel_shuffle(self.decoders[band](features[band]), 16)
            target = F.interpolate(target, drawn.shape[2:], mode="bilinear", antialias=True)
            loss = loss + F.cross_entropy(self.auxiliary[band](features[band].mean((2, 3))), labels)
            loss = loss + (drawn - target).square().mean()
        return loss


def side_by_side(batches, pretrained=False):
    """Each step's two losses, and how far apart each tensor ends, as a share of how far it moved."""
    size, dtype, steps = batches[0].images.shape[-1], batches[0].images.dtype, len(batches)
    config = load_config("ffdi-pacs", {"image_size": size, "steps": steps, "precision": "float32"})
    method = build_method(config, Task(tuple("abcdefg"), tuple("xyz"), steps), pretrained).to(dtype)

    def weights():
        return {name.removeprefix("model."): x.clone() for name, x in method.state_dict().items()}

    (plain := PlainFfdi().to(dtype)).load_state_dict(start := weights())
    rates = [{"params": m.parameters(), "lr": 0.01 if m is plain.auxiliary else 0.001} for m in plain.children()]
    optimiser = torch.optim.SGD(rates, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [round(0.8 * steps)])
    stepper, seen, losses = Stepper(method, World(torch.device("cpu"))), [], []
    method.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))  # the augmented images
    for step, batch in enumerate(batches):
        ours = stepper.step(step, batch)["loss"]
        optimiser.zero_grad()
        (theirs := plain(seen.pop(), batch.labels)).backward()
        optimiser.step(), schedule.step()
        losses.append((ours.item(), theirs.item()))
    end = plain.state_dict()
    gaps = {
        name: (x - end[name]).float().norm() / (end[name] - start[name]).float().norm() for name, x in weights().items()
    }
    return losses, gaps


def test_the_published_recipe_trains_as_a_plain_implementation_does():
    """In float32, one rounding can flip a ReLU, and move a tensor by a tenth of its whole update."""
    batches = [Batch(torch.rand(6, 3, 64, 64).double(), torch.arange(6), torch.arange(6) % 3) for _ in range(3)]
    losses, gaps = side_by_side(batches)
    assert all(abs(ours / theirs - 1) < 1e-6 for ours, theirs in losses)
    assert all(gap < 1e-5 for gap in gaps.values())
