import pytest
import torch

from freqdg.nn import AmplitudeNoise, SpectralFilter
from tests.nn.test_modules import each_device
from tests.oracles import error


def aloft(x, draws, strength, radius):
    """The paper's formula on `[batch, height, width, channels]`. `draws` start at the row `-radius`."""
    spectrum = torch.fft.rfft2(x, dim=(1, 2), norm="ortho")
    amplitude, rows = spectrum.abs(), torch.arange(-radius, radius + 1)
    noise = torch.zeros_like(amplitude)
    noise[:, rows, : radius + 1] = draws.view(len(x), len(rows), radius + 1, -1).to(x)
    changed = (amplitude + strength * noise * amplitude.std(0)) * (1j * spectrum.angle()).exp()
    return torch.fft.irfft2(changed, x.shape[1:3], dim=(1, 2), norm="ortho")


@pytest.fixture
def draws(monkeypatch):
    """What the layer drew, in order."""
    real, found = torch.randn, []

    def randn(*arguments, **options):
        found.append(real(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(torch, "randn", randn)
    return found


@each_device
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    ("grid", "window", "radius"), [((14, 14, 3), 0.35, 4), ((7, 10, 3), 0.49, 3), ((6, 5, 30), 0, 0)]
)
def test_values_and_gradients_equal_the_papers_formula(draws, device, dtype, bound, grid, window, radius):
    exact, grad = (torch.randn(4, *grid, dtype=torch.float64) for _ in range(2))
    x = exact.to(device, dtype, copy=True).requires_grad_()
    out = AmplitudeNoise(0.7, window, p=1)(x)
    expected = aloft(exact.requires_grad_(), draws[-1], 0.7, radius)
    assert error(out.cpu(), expected) < bound < error(out.cpu(), exact)
    assert (
        error(torch.autograd.grad(out, x, grad.to(x))[0].cpu(), torch.autograd.grad(expected, exact, grad)[0]) < bound
    )


def seeded(layer, x):
    torch.manual_seed(3)
    return layer(x)


def test_the_layout_changes_nothing():
    x = torch.randn(3, 6, 8, 5)
    maps = seeded(AmplitudeNoise(p=1, dim=(2, 3)), x.permute(0, 3, 1, 2).contiguous())
    assert maps.is_contiguous() and error(maps.permute(0, 2, 3, 1), seeded(AmplitudeNoise(p=1), x)) < 1e-6


def test_half_precision_is_rounded_once():
    x, layer = torch.randn(3, 6, 8, 5).bfloat16(), AmplitudeNoise(p=1)
    with torch.autocast("cpu"):
        out = seeded(layer, x)
    assert torch.equal(out, seeded(layer, x.float()).bfloat16())


def test_flat_features_and_equal_samples_have_finite_gradients():
    x = torch.zeros(3, 6, 6, 2, requires_grad=True)
    (out := AmplitudeNoise(p=1)(x)).sum().backward()
    assert out.abs().max() < 1e-4 and x.grad.isfinite().all()


def test_a_blank_sample_gets_noise_of_phase_zero_and_a_bounded_gradient(draws):
    x = torch.randn(3, 6, 6, 2, dtype=torch.float64).index_fill(0, torch.tensor(1), 0).requires_grad_()
    out = AmplitudeNoise(p=1)(x)
    assert error(out, aloft(x, draws[-1], 1, 2)) < 1e-9
    assert torch.autograd.grad(out, x, torch.randn_like(x))[0][1].abs().max() < 100


def test_evaluation_and_a_lone_sample_get_no_noise():
    x = torch.randn(3, 6, 6, 2)
    assert AmplitudeNoise(p=1).eval()(x) is x and torch.equal(AmplitudeNoise(p=1)(x[:1]), x[:1])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_has_noise_with_chance_p(compiled):
    x, layer = torch.randn(2, 4, 4, 2), AmplitudeNoise(p=0.25)
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    assert 30 < sum(not torch.equal(layer(x), x) for _ in range(200)) < 70


def test_a_filter_masks_the_noisy_features_and_stores_nothing_more():
    x, plain, noisy = torch.randn(3, 4, 6, 7), *(SpectralFilter((6, 7), 4, True, noise=n) for n in (0, 0.5))
    torch.nn.init.normal_(plain.weight)
    noisy.load_state_dict(plain.state_dict())
    noisy.noise.p = 1
    assert torch.equal(seeded(noisy, x), plain(seeded(AmplitudeNoise(0.5, p=1, dim=(2, 3)), x)))
    assert torch.equal(noisy.eval()(x), plain(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AmplitudeNoise(-1), "strength is -1"),
        (lambda: AmplitudeNoise(window=0.5), "window is 0.5"),
        (lambda: AmplitudeNoise(p=2), "p 2"),
        (lambda: SpectralFilter(8, noise=1), "two axes"),
        (lambda: AmplitudeNoise()(torch.ones(4, 4, 2)), "no first axis for the batch"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
