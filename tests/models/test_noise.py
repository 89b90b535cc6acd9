import copy

import pytest
import timm
import torch

from freqdg.models.noise import add_amplitude_noise
from freqdg.nn import AmplitudeNoise

BACKBONES = {
    "famlp_digits": ({"img_size": 32}, (2, 8, 8, 128)),
    "famlp_gf_ti": ({"img_size": 32}, (2, 2, 2, 256)),
    "gmlp_ti16_224": ({"img_size": 32}, (2, 2, 2, 128)),
    "resmlp_12_224": ({"img_size": 32}, (2, 2, 2, 384)),
    "deit_tiny_distilled_patch16_224": ({"img_size": 32, "depth": 2}, (2, 2, 2, 192)),
    "resnet10t": ({}, (2, 8, 8, 64)),
    "convnext_atto": ({}, (2, 8, 8, 40)),
    "swin_tiny_patch4_window7_224": ({"img_size": 32, "depths": (1, 1), "num_heads": (3, 6)}, (2, 8, 8, 96)),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_noise_meets_each_familys_grid_in_training_alone(name):
    (options, first_grid), x, grids = BACKBONES[name], torch.randn(2, 3, 32, 32), []
    plain = timm.create_model(name, num_classes=3, **options)
    add_amplitude_noise(model := copy.deepcopy(plain), 1)
    for noise in (layers := [m for m in model.modules() if isinstance(m, AmplitudeNoise)]):
        noise.p = 1
        noise.register_forward_hook(lambda m, i, out: grids.append((out - i[0]).movedim(m.dim, (1, 2))))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(model.eval().forward_features(x), plain.eval().forward_features(x)) and not grids
    model.train()(x).sum().backward()
    assert len(grids) == len(layers) and grids[0].shape == first_grid and grids[0].any()


def test_the_stream_and_class_tokens_get_none():
    model, x = timm.create_model("deit_tiny_patch16_224", img_size=64, depth=1), torch.randn(2, 17, 192)
    block = model.blocks[0]
    normalised = block.norm1(x)
    add_amplitude_noise(model, 1)
    block.amplitude_noise.p = 1
    assert (block.norm1(x) != normalised).any(2).tolist() == [[False] + [True] * 16] * 2
    for last in (block.attn.proj, block.mlp.fc2):
        torch.nn.init.zeros_(last.weight)
    assert torch.equal(block(x), x)


def test_a_copy_follows_its_own_mode():
    model, x = timm.create_model("famlp_digits", img_size=32), torch.randn(2, 3, 32, 32)
    expected = model.eval().forward_features(x)
    add_amplitude_noise(model.train(), 1)
    assert torch.equal(copy.deepcopy(model).eval().forward_features(x), expected)
    assert not all(torch.equal(model.forward_features(x), expected) for _ in range(3))
