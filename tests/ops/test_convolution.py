import pytest
import torch

import freqdg
from freqdg.ops import BackendError
from freqdg.ops.convolution import convolution
from tests import oracles

TOLERANCES = {torch.float32: (2e-5, 1e-4)}


def arguments(batch, height, width, channels, filters):
    return [torch.randn(batch, height, width, channels), torch.randn(filters, 3, 3, channels)]


@pytest.fixture
def kernel(target):
    if not target.isa:
        pytest.skip("the only kernel is the CPU's")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 16, 16),
        (2, 7, 7, 80, 48),  # a chunk and a panel that are not full
        (3, 13, 20, 16, 32),  # tiles of 7, cut by both edges
        (2, 3, 11, 32, 16),  # tiles of 4
        (40, 14, 14, 16, 16),  # several blocks for each task
        (13, 8, 8, 208, 208),  # a team shares the panels of two blocks
    ],
    ids=str,
)
def test_values_and_gradients(kernel, threads, count, sizes, ran):
    threads(count)
    oracles.assert_matches(convolution, oracles.convolution, arguments(*sizes), tolerances=TOLERANCES)
    assert ran == [("convolution", "native"), ("convolution_backward", "native")]


def test_the_kernel_hands_no_work_to_torch(kernel):
    inputs = [x.requires_grad_() for x in arguments(2, 7, 7, 16, 16)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        convolution(*inputs).sum().backward()
    torchs = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert torchs and not [name for name in torchs if "conv" in name or "mm" in name]


@pytest.mark.parametrize("wanted", [0, 1])
def test_each_gradient_alone(kernel, threads, wanted):
    threads(2)
    inputs, grad = [x.requires_grad_() for x in arguments(30, 14, 14, 16, 32)], torch.randn(30, 14, 14, 32)
    both = torch.autograd.grad(convolution(*inputs), inputs, grad)
    inputs[1 - wanted].requires_grad_(False)
    assert torch.equal(torch.autograd.grad(convolution(*inputs), inputs[wanted], grad)[0], both[wanted])


def test_rectified_features_of_a_wide_layer_keep_the_bound(kernel):
    x, weight = arguments(1, 7, 7, 512, 64)
    oracles.assert_matches(convolution, oracles.convolution, [x.relu(), weight], tolerances=TOLERANCES)


def test_a_nan_stays_in_the_tiles_that_it_touches(kernel):
    x, weight = arguments(2, 14, 14, 16, 16)
    x[1, 2, 6, 0] = torch.nan
    bad = convolution(x, weight).isnan()
    assert bad[1, 1:4, 5:8].all() and not bad[0].any() and not bad[1, 7:].any()


def test_second_derivatives_are_the_direct_sums(kernel):
    inputs = [x.requires_grad_() for x in arguments(2, 7, 7, 16, 16)]

    def penalty(op, leaves):
        grads = torch.autograd.grad(op(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    exact = penalty(oracles.convolution, [oracles.wide(x).requires_grad_() for x in inputs])
    assert max(map(oracles.error, penalty(convolution, inputs), exact)) < 1e-4


def test_the_registered_op_passes_torchs_checks():
    inputs = [x.requires_grad_() for x in arguments(2, 7, 5, 16, 32)]
    assert set(torch.library.opcheck(torch.ops.freqdg.convolution, (*inputs, "native")).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("filters", "dtype", "reason"),
    [(40, torch.float32, "multiples of 16"), (32, torch.float64, "no torch.float64 kernel")],
)
def test_what_the_kernel_cannot_serve_goes_to_torch_or_is_named(filters, dtype, reason, ran):
    inputs = [x.to(dtype) for x in arguments(8, 14, 14, 32, filters)]
    with freqdg.backend("native"), pytest.raises(BackendError, match=reason):
        convolution(*inputs)
    assert oracles.error(convolution(*inputs), oracles.convolution(*inputs)) < 1e-5
    assert ran == [("convolution", "reference")]


@pytest.mark.parametrize(("backend", "dtype"), [("native", torch.bfloat16), ("triton", torch.float32)])
def test_there_is_no_other_kernel(backend, dtype):
    with freqdg.backend(backend), pytest.raises(BackendError, match="for float32 on a CPU"):
        convolution(*(x.to(dtype) for x in arguments(2, 7, 7, 16, 16)))


def test_a_weight_of_other_channels_is_named():
    with pytest.raises(ValueError, match=r"weight is \[16, 3, 3, 32\].*must be \[16, 3, 3, 16\]"):
        convolution(torch.ones(1, 7, 7, 16), torch.ones(16, 3, 3, 32))
