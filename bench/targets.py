"""The speed that the CPU kernels are held to, in float32, as ratios within one run."""

from dataclasses import dataclass

from bench.cases import classify, grid, images, projection, tokens
from freqdg.ops.verify import Case


@dataclass(frozen=True)
class Target:
    case: Case
    least: float
    aim: float | None
    direction: str = "both"
    peer: str | None = None  # None is the fastest


CPU_TARGETS = (
    Target(tokens(16, 768), 4, 10),
    Target(tokens(16, 768), 2, None, "forward", "ducc0"),
    Target(grid(64, 384), 8, 15, peer="eager"),
    Target(images(48), 4, 10),
    Target(projection(16, 64), 2, 4),
    Target(classify(48, 512), 2.5, 4),
    Target(classify(48, 512, 65), 2, 3),
)
