import pytest
import torch

import freqdg
from freqdg.ops import BackendError, augment
from freqdg.ops.augment import away_from_the_cut
from tests import oracles
from tests.oracles import error, wide

OPS = ["amplitude_mix", "frequency_noise"]


def arguments(op, shape, dtype=torch.float32, radius=3):
    """Pixels that reach both ends of the clip, and noise that turns phases by more than a circle."""
    images, field = away_from_the_cut(torch.rand(shape)).to(dtype), (shape[0], shape[2], shape[3] // 2 + 1)
    if op == "amplitude_mix":
        return [images, torch.rand(shape).square().to(dtype), torch.arange(shape[0]) * 5 - 7, torch.rand(shape[0])]
    return [images, 0.5 + torch.rand(field), 3 * torch.randn(field), min(radius, max(shape[2:]))]


def run(op, given, device="cpu"):
    return getattr(augment, op)(*(x.to(device) if isinstance(x, torch.Tensor) else x for x in given)).cpu()


def widened(x):
    return wide(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def exact(op, given):
    return getattr(oracles, op)(*map(widened, given))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dtype", "radius"),
    [
        ((2, 3, 32, 32), torch.float32, 3),
        ((1, 2, 37, 35), torch.float32, 17),
        ((3, 1, 6, 40), torch.float32, 0),
        ((2, 1, 1, 1), torch.float32, 0),
        ((1, 1, 2, 7), torch.float32, 7),
        ((2, 1, 10, 18), torch.bfloat16, 2),
        ((2, 1, 10, 18), torch.float16, 2),
    ],
    ids=str,
)
def test_it_matches_the_definition(target, op, shape, dtype, radius):
    given = arguments(op, shape, dtype, radius)
    out = run(op, given, target.device)
    assert out.dtype == dtype and error(out, exact(op, given)) <= oracles.TOLERANCES[dtype][0]


@pytest.mark.parametrize("op", OPS)
def test_each_image_is_clipped_to_the_unit_range_widened_to_its_own(target, op):
    images, *rest = arguments(op, (3, 2, 9, 10))
    images = (images - images.min()) / (images.max() - images.min())
    given = [torch.stack([0.2 + 0.6 * images[0], 255 * images[1], 5 * images[2] - 2]), *rest]
    for out, expected in zip(run(op, given, target.device), exact(op, given), strict=True):
        assert error(out, expected) <= 1e-5


@pytest.mark.parametrize("op", OPS)
def test_full_size_images_match_however_threads_divide_them(target, threads, op):
    if target.interpreted:
        pytest.skip("too slow in the interpreter")
    threads(4)  # so that a thread starts in the middle of an image
    given = arguments(op, (2, 3, 112, 224), radius=25)
    with freqdg.backend("reference"):
        expected = run(op, map(widened, given))
    assert error(run(op, given, target.device), expected) <= 1e-5


@pytest.mark.parametrize("op", OPS)
def test_only_the_reference_calls_torch_fft(target, op, monkeypatch):
    given, calls, rfft2 = arguments(op, (1, 1, 6, 8)), [], torch.fft.rfft2
    monkeypatch.setattr(torch.fft, "rfft2", lambda x: calls.append(x) or rfft2(x))
    run(op, given, target.device)
    assert bool(calls) == (target.backend == "reference")


@pytest.mark.parametrize("op", OPS)
def test_a_black_image_has_phase_zero(target, op):
    images, *rest = arguments(op, (1, 1, 8, 10))
    given = [torch.zeros_like(images), *rest]
    assert error(run(op, given, target.device), exact(op, given)) <= 1e-5


@pytest.mark.parametrize("op", OPS)
def test_a_nan_stays_in_its_plane(target, op):
    given = arguments(op, (2, 2, 6, 8))
    given[0] = (given[0] + 1) / 3  # within [0, 1], so that no plane has a say in another's clip
    expected = exact(op, given)
    given[0][0, 1, 2, 3] = torch.nan
    out = run(op, given, target.device)
    assert out[0, 1].isnan().all() and error(out[1], expected[1]) <= 1e-5 and error(out[0, 0], expected[0, 0]) <= 1e-5


def test_mixing_none_of_the_partner_returns_even_a_flat_image(target):
    images = torch.tensor([0.3, 1.0]).view(2, 1, 1, 1).expand(2, 1, 14, 35)
    assert (
        error(
            run("amplitude_mix", [images, torch.rand(2, 1, 14, 35), torch.arange(2), torch.zeros(2)], target.device),
            images,
        )
        < 1e-5
    )


@pytest.mark.parametrize("op", OPS)
def test_gradients_come_from_the_reference_and_a_named_kernel_says_so(op):
    images, *rest = arguments(op, (2, 2, 6, 5))
    grad, leaf = torch.randn_like(images), wide(images).requires_grad_()
    (expected,) = torch.autograd.grad(getattr(oracles, op)(leaf, *map(widened, rest)), leaf, grad)
    assert error(torch.autograd.grad(run(op, [images.requires_grad_(), *rest]), images, grad)[0], expected) < 1e-4
    with freqdg.backend("native"), pytest.raises(BackendError, match="no derivative"):
        run(op, [images, *rest])


@pytest.mark.parametrize("op", OPS)
def test_it_is_a_well_formed_op_that_traces_whole(op):
    given = [*arguments(op, (2, 2, 6, 5)), *[2] * (op == "amplitude_mix")]
    torch.library.opcheck(getattr(torch.ops.freqdg, op).default, (*given, "auto"))
    traced = torch.compile(getattr(augment, op), fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*given), run(op, given))


@pytest.mark.parametrize(("op", "name"), [("amplitude_mix", "others"), ("frequency_noise", "factor")])
def test_a_wrong_shape_never_reaches_a_kernel(op, name):
    images, second, *rest = arguments(op, (2, 2, 6, 5))
    with pytest.raises(ValueError, match=f"{name} is"):
        run(op, [images, second[:1], *rest])


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_captured_graph_replays_on_new_images(op):
    given = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments(op, (2, 3, 32, 32))]
    images, expected, graph = given[0].clone(), getattr(augment, op)(*given), torch.cuda.CUDAGraph()
    given[0].zero_()
    with torch.cuda.graph(graph):
        out = getattr(augment, op)(*given)
    given[0].copy_(images)
    graph.replay()
    assert torch.equal(out, expected)


def assert_keeps_amplitudes_on_the_cut(device):
    """Half of this impulse's frequencies have a phase of exactly ±π. Either sign will do, but not their mean."""
    images = torch.full((1, 1, 2, 4), 0.5)
    images[0, 0, 0, 2] += 0.1
    factor = torch.full((1, 2, 3), 1.5)
    factor[0, 0, 0] = 1
    out = run("frequency_noise", [images, factor, torch.zeros(1, 2, 3), 0], device)
    assert error(torch.fft.rfft2(out).abs(), torch.fft.rfft2(images).abs()) < 1e-4


def test_noise_on_the_phase_keeps_amplitudes_on_the_cut(target):
    assert_keeps_amplitudes_on_the_cut(target.device)


def assert_mixes_inside_a_window(device, size, radius):
    inputs = [torch.rand(3, 2, *size), torch.rand(3, 2, *size), torch.tensor([2, 0, 1]), torch.tensor([1, 0.5, 0.2])]
    assert error(run("amplitude_mix", [*inputs, radius], device), exact("amplitude_mix", [*inputs, radius])) < 1e-5


@pytest.mark.parametrize(("size", "radius"), [((12, 10), 0), ((21, 18), 3), ((40, 9), 9)])
def test_mixing_inside_a_window(target, size, radius):
    assert_mixes_inside_a_window(target.device, size, radius)
