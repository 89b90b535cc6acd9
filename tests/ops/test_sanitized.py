"""Every kernel once, on small shapes that fill no tile: what `make gpu-check` runs under compute-sanitizer.

The CUDA module comes first, so that a stage that runs out of time has still reached it.
"""

import pytest
import torch

import freqdg
from freqdg.ops import low_rank_project, spectral_filter
from tests import oracles
from tests.ops import test_augment as augment
from tests.ops import test_bilinear as bilinear
from tests.ops.samples import SAMPLES, each_op

pytestmark = pytest.mark.sanitized


def on(gpu_backend):
    gpu = pytest.param("cuda", gpu_backend, marks=pytest.mark.gpu)
    return pytest.mark.parametrize(("device", "backend"), [gpu, ("cpu", "native")])


@on("native")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [5, 33, 65])  # one for each of its variants
def test_the_solver(device, backend, dtype, n, ran):
    x, limits = oracles.with_gap(2, n + 2, n, 2, dtype), oracles.PROJECTION_TOLERANCES
    with freqdg.backend(backend):
        oracles.assert_matches(low_rank_project, oracles.low_rank_project, [x], device, limits, rank=2)
    assert ran[0] == ("low_rank_project", "native")


@on("native")
def test_the_cuda_modules_other_kernels(device, backend):
    with freqdg.backend(backend):
        for name in ("plane", "grid", "volume", "adaptive", "low_rank_enhance", "pool", "classify"):
            SAMPLES[name].check(SAMPLES[name].make(3), device)
        for op in augment.OPS:
            given = augment.arguments(op, (3, 1, 6, 40), radius=1)
            assert oracles.error(augment.run(op, given, device), augment.exact(op, given)) <= 1e-5


@on("native")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_summed_primes_and_every_slot_of_the_bilinear_pipelines(device, backend, dtype):
    with freqdg.backend(backend):
        for shape, mask, dim in (((5, 19, 66), (19, 34, 2), (1, 2)), ((301, 30), (16, 2), 1)):
            inputs = [torch.randn(shape).to(dtype), torch.randn(mask)]
            oracles.assert_matches(spectral_filter, oracles.spectral_filter, inputs, device, dim=dim)
        for batch, channels, positions, signed in ((700, 5, 3, False), (1, 270, 200, True)):
            bilinear.check(device, *bilinear.features(batch, channels, 66, (positions,), dtype, signed), 3)


@on("triton")
@each_op
def test_each_op(device, backend, sample):
    with freqdg.backend(backend):
        sample.check(sample.make(3), device)


@on("triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_filter_whose_width_has_two_factors(device, backend, dtype):
    inputs = [torch.randn(3, 19, 42).to(dtype), torch.randn(19, 22, 2)]
    with freqdg.backend(backend):
        oracles.assert_matches(spectral_filter, oracles.spectral_filter, inputs, device)


@on("triton")
@pytest.mark.parametrize("op", augment.OPS)
def test_the_augmentations(device, backend, op):
    given = augment.arguments(op, (3, 1, 6, 40), radius=0)
    with freqdg.backend(backend):
        assert oracles.error(augment.run(op, given, device), augment.exact(op, given)) <= 1e-5
