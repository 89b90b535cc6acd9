"""One small call of each op, for the tests that treat all ops alike."""

from dataclasses import dataclass, field

import pytest
import torch

from freqdg import ops
from tests import oracles


@dataclass(frozen=True)
class Sample:
    name: str
    make: object  # batch -> inputs
    batched: int  # how many of the inputs have a batch axis; they come first
    options: dict = field(default_factory=dict)

    def __call__(self, *inputs):
        return getattr(ops, self.function)(*inputs, **self.options)

    @property
    def function(self):
        return "spectral_filter" if self.name == "volume_filter" else self.name

    def oracle(self, *inputs):
        return getattr(oracles, self.function)(*inputs, **self.options)

    def inputs(self, batch=3, device="cpu", double=False):
        return [(oracles.wide(x) if double else x).to(device).requires_grad_() for x in self.make(batch)]

    def check(self, inputs, device="cpu", grad=None):
        tolerances = oracles.PROJECTION_TOLERANCES if "rank" in self.options else oracles.TOLERANCES
        oracles.assert_matches(self, self.oracle, inputs, device, tolerances, grad)


def _features(n):
    return [torch.rand(n, 9, 2, 1) + 0.1, torch.rand(n, 8, 2, 1) + 0.1]


def enhancement(features, width, rank):
    """`down` and `up`. Weak columns leave a gap at the cut."""
    down = torch.randn(features, width) / features**0.5
    down[:, rank:] *= 0.2
    return [down, torch.randn(width, features) / width**0.5]


SAMPLES = {
    "plane": Sample("spectral_filter", lambda n: [torch.randn(n, 5, 6), torch.randn(5, 4, 2)], 1),
    "grid": Sample(
        "spectral_filter", lambda n: [torch.randn(n, 3, 4, 8), torch.randn(3, 3, 8, 2)], 1, {"dim": (-3, -2)}
    ),
    "volume": Sample(
        "volume_filter", lambda n: [torch.randn(n, 3, 2, 4), torch.randn(3, 2, 3, 2)], 1, {"dim": (-3, -2, -1)}
    ),
    "low_rank_real": Sample("low_rank_project", lambda n: [oracles.with_gap(n, 6, 4, 2)], 1, {"rank": 2}),
    "low_rank_complex": Sample(
        "low_rank_project", lambda n: [oracles.with_gap(n, 5, 4, 2, torch.complex64)], 1, {"rank": 2}
    ),
    "adaptive": Sample(
        "adaptive_filter",
        lambda n: [torch.randn(n, 6, 8), *enhancement(5, 3, 1), torch.randn(5, 5, 2)],
        1,
        {"rank": 1, "prefix": 1},
    ),
    "low_rank_enhance": Sample(
        "low_rank_enhance", lambda n: [torch.randn(n, 5, 4), *enhancement(4, 3, 1)], 1, {"rank": 1, "spectral": False}
    ),
    "pool": Sample("bilinear_pool", _features, 2),
    "classify": Sample("bilinear_classify", lambda n: [*_features(n), torch.randn(3, 72), torch.randn(3)], 2),
}
each_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def loss(out):
    """Not linear, so that second derivatives pass through the gradient as well as the inputs."""
    real = torch.view_as_real(out) if out.is_complex() else out
    return (real * torch.arange(real.shape[-1], device=out.device).add(1)).sin().sum()
