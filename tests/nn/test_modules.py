import copy
import pickle

import pytest
import safetensors.torch
import torch

from freqdg.nn import AdaptiveFourierFilter, BilinearClassifier, BilinearPool, SpectralFilter
from tests import oracles
from tests.oracles import error

MODULES = {
    "filter": (lambda: SpectralFilter((6, 7)), (3, 2, 6, 7)),
    "grid": (lambda: SpectralFilter((6, 7), 8), (3, 6, 7, 8)),
    "channels_first": (lambda: SpectralFilter((6, 7), 4, channels_first=True), (3, 4, 6, 7)),
    "adaptive": (lambda: AdaptiveFourierFilter(16, 24, width=6, rank=2), (3, 16, 24)),
    "classifier": (lambda: BilinearClassifier(5, 5, 3, scale=4), (3, 5, 2, 2)),
}
each_module = pytest.mark.parametrize("name", MODULES)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def trained(name, device="cpu"):
    make, shape = MODULES[name]
    module = make()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.to(device), torch.rand(shape, device=device)


@pytest.mark.parametrize("name", ["filter", "grid", "channels_first", "adaptive"])
def test_filters_start_as_the_identity_at_any_size(name):
    make, shape = MODULES[name]
    larger = {"grid": (2, 9, 10, 8), "adaptive": (2, 25, 24)}.get(name, (2, 4, 9, 10))
    for x in (torch.randn(shape), torch.randn(larger)):
        assert error(make()(x), x) < 1e-6


@pytest.mark.parametrize("channels", [24, 15])
def test_the_adaptive_filter_equals_the_papers_formula(channels):
    layer = AdaptiveFourierFilter(16, channels, width=6, rank=2, dtype=torch.float64)
    weight, down, up = parameters = [torch.nn.init.normal_(p) for p in layer.parameters()]
    x = torch.randn(2, 16, channels, dtype=torch.float64, requires_grad=True)
    spectrum = torch.fft.rfft2(x, norm="ortho")
    enhanced = oracles.low_rank_project(spectrum @ down.cdouble(), 2) @ up.cdouble()
    expected = torch.fft.irfft2(spectrum * torch.view_as_complex(weight) + enhanced, s=(16, channels), norm="ortho")
    out, grad = layer(x), torch.randn_like(x)
    assert error(out, expected) < 1e-12
    for pair in zip(*(torch.autograd.grad(y, [x, *parameters], grad) for y in (out, expected)), strict=True):
        assert error(*pair) < 1e-10


def test_a_resampled_filter_is_still_the_same_convolution():
    def blur(x):
        return (2 * x + x.roll(1, -2) + x.roll(1, -1)) / 4

    impulse = torch.zeros(16, 16)
    impulse[0, 0] = 1
    layer, x = SpectralFilter((16, 16)), torch.randn(2, 24, 21)
    layer.weight.data = torch.view_as_real(torch.fft.rfft2(blur(impulse)))
    assert error(layer(x), blur(x)) < 1e-5


def test_a_resampled_token_filter_still_mixes_the_same_neighbours():
    def blur(x, side):
        return (2 * x + x.roll(1, -2) + x.roll(1 - side, -2)) / 4  # left, and below left, on a flattened grid

    impulse = torch.zeros(196, 4)
    impulse[0, 0] = 1
    layer, x = AdaptiveFourierFilter(196, 4, lre=False), torch.randn(2, 49, 4)
    layer.weight.data = torch.view_as_real(torch.fft.rfft2(blur(impulse, 14)))
    assert error(layer(x), blur(x, 7)) < 1e-5


def test_the_classifier_is_a_linear_layer_on_the_scaled_pool():
    module, x = trained("classifier")
    linear = torch.nn.Linear(25, 3)
    linear.load_state_dict(module.state_dict())
    assert error(module(x), linear(4 * BilinearPool()(x, x))) < 1e-5


@each_module
@each_device
def test_autocast_with_a_scaler_keeps_float32_weights_and_skips_a_nan_step(name, device):
    module, x = trained(name, device)
    optimiser, scaler = torch.optim.SGD(module.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=4)
    for poisoned in (True, False):
        before, inputs = copy.deepcopy(module.state_dict()), x.half()
        inputs[0] = torch.nan if poisoned else 1 - inputs[0]
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = module(inputs).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        assert all(p.dtype == p.grad.dtype == torch.float32 for p in module.parameters())
        assert all(torch.equal(value, before[key]) == poisoned for key, value in module.state_dict().items())


@each_module
def test_conversion_to_bfloat16(name):
    module, x = trained(name)
    module, x = module.to(torch.bfloat16), x.bfloat16()
    out = module(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and all(p.grad.dtype == torch.bfloat16 for p in module.parameters())
    assert error(out, module.double()(x.double())) < 2e-2


@each_module
def test_copies_pickles_and_safetensors_compute_the_same(name):
    module, x = trained(name)
    loaded = MODULES[name][0]()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded):
        assert torch.equal(twin(x), module(x))


@each_module
def test_empty_batches(name):
    module, x = trained(name)
    assert module(x[:0]).shape == (0, *module(x).shape[1:])


@each_device
@pytest.mark.filterwarnings("ignore:.*complex operators")
def test_a_whole_model_through_inductor(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.adaptive, self.head = trained("adaptive")[0], BilinearClassifier(16, 16, 3)

        def forward(self, x):
            return self.head(self.adaptive(x.mT).sigmoid())

    model, x = Model().to(device), torch.randn(3, 24, 16, device=device)
    outputs = [model(x), torch.compile(model, fullgraph=True)(x)]
    assert error(*outputs) < 1e-5
    for pair in zip(
        *(torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in outputs), strict=True
    ):
        assert error(*pair) < 1e-4
