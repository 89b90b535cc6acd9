from copy import deepcopy

import pytest
import torch
from torch import nn

import freqdg
from freqdg.cli import main
from freqdg.nn.convolution import tile_convolutions
from tests import oracles
from tests.runs import train


def tiled(model):
    tile_convolutions(copy := deepcopy(model))
    return copy


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_tiled_model_has_the_same_names_values_and_gradients(bias, layout, ran):
    plain = nn.Sequential(nn.Conv2d(64, 32, 3, padding=1, bias=bias), nn.ELU(inplace=True)).to(memory_format=layout)
    ours, x, grad = tiled(plain), torch.randn(8, 64, 7, 14, requires_grad=True), torch.randn(8, 32, 7, 14)
    results = [[out := m(x), *torch.autograd.grad(out, [x, *m.parameters()], grad)] for m in (ours, plain)]
    assert ran == [("convolution", "native"), ("convolution_backward", "native")]
    assert max(map(oracles.error, *results)) < 2e-5 and ours.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    "other",
    [
        {"kernel_size": 5},
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"out_channels": 24},
    ],
    ids=str,
)
def test_other_convolutions_stay_torchs(other):
    assert type(tiled(nn.Conv2d(32, **{"out_channels": 32, "kernel_size": 3, "padding": 1} | other))) is nn.Conv2d


def test_calls_that_the_kernel_does_not_suit_stay_torchs(ran):
    plain, x = nn.Conv2d(256, 256, 3, padding=1), torch.randn(8, 256, 7, 7)
    ours = tiled(plain)
    for given in (x[..., :2, :2], x[:1], x[0]):
        assert torch.equal(ours(given), plain(given))
    for context in (torch.autocast("cpu"), freqdg.backend("reference"), freqdg.backend("triton")):
        with context:
            assert torch.equal(ours(x), plain(x))
    assert torch.equal(deepcopy(ours).double()(x.double()), plain.double()(x.double())) and not ran
    ours(x)
    assert ran == [("convolution", "native")]


def test_eval_and_predict_take_the_kernel(data, tmp_path, ran):
    train(data, tmp_path, steps=2, evaluations=1)
    for command in (["eval", str(tmp_path), "--data", str(data)], ["predict", str(tmp_path), str(data)]):
        ran.clear()
        assert main([*command, "--device", "cpu"]) == 0 and set(ran) == {("convolution", "native")}
