import argparse
import copy

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F

import freqdg
from freqdg.errors import UserError
from freqdg.models.gfnet import GFNet, HierarchicalGFNet
from freqdg.models.weights import load_weights
from freqdg.nn import AdaptiveFourierFilter
from tests import oracles
from tests.oracles import error

SMALL = {
    "mixer": lambda: timm.models.MlpMixer(img_size=64, num_blocks=2, embed_dim=80),
    "gmlp": lambda: timm.create_model("gmlp_ti16_224", img_size=64),
    "resmlp": lambda: timm.create_model("resmlp_12_224", img_size=64),
    "vit": lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=64, depth=2),
    "resnet": lambda: timm.create_model("resnet18"),
}


@pytest.mark.parametrize("name", SMALL)
def test_added_filters_change_nothing_until_they_train(name):
    model, x = SMALL[name]().eval(), torch.randn(2, 3, 64, 64)
    for parameter in model.parameters():  # ResNet starts with each block's output at zero
        parameter.data += 0.01 * torch.randn_like(parameter)
    state, before = copy.deepcopy(model.state_dict()), model(x)
    freqdg.add_fourier_filters(model, image_size=64)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in state.items())
    out = copy.deepcopy(model)(x)
    assert error(out, before) < 1e-4
    model(x).square().sum().backward()
    filters = [m for m in model.modules() if isinstance(m, AdaptiveFourierFilter)]
    assert len(filters) == (8 if name == "resnet" else len(model.blocks))
    assert all(f.weight.grad.any() and f.enhancement.up.grad.any() for f in filters)


def test_class_tokens_bypass_the_filter():
    block = freqdg.add_fourier_filters(SMALL["vit"]()).blocks[0]
    torch.nn.init.zeros_(block.fourier_filter.weight)
    seen = []
    block.norm1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    block(x := torch.randn(1, 18, 192))
    assert torch.equal(seen[0][:, :2], x[:, :2]) and not seen[0][:, 2:].any()


def test_filters_are_refused_twice_or_in_an_unknown_model():
    with pytest.raises(UserError, match="already"):
        freqdg.add_fourier_filters(freqdg.add_fourier_filters(SMALL["mixer"]()))
    with pytest.raises(UserError, match="not a Linear"):
        freqdg.add_fourier_filters(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("famlp_b", 61),
        ("famlp_s", 21),
        ("famlp_gf_s", 25),
        ("famlp_gf_b", 43),
        ("famlp_gf_ti", 7),
        ("famlp_gf_xs", 16),
        ("famlp_gf_h_ti", 15),
        ("famlp_gf_h_s", 32),
        ("famlp_gf_h_b", 54),
        ("ffdi_resnet18", 18),
        ("ffdi_resnet50", 128),
    ],
)
def test_named_models_have_their_size_and_give_logits(name, millions):
    with torch.device("meta"):
        model = freqdg.create_model(name, 7, pretrained=False)
        assert model(torch.empty(2, 3, 224, 224)).shape == (2, 7)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize("name", ["famlp_digits", "ffdi_digits", "digits_cnn"])
def test_digits_models_need_no_weights(name):
    assert freqdg.create_model(name, 10)(torch.randn(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize("name", ["digits_cnn", "famlp_digits", "famlp_gf_ti", "famlp_gf_h_ti", "famlp_s"])
def test_our_backbones_are_timm_models(name):
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=5)
        features = model.forward_features(torch.empty(2, *timm.data.resolve_data_config(model=model)["input_size"]))
        assert model.get_classifier()(model.forward_head(features, pre_logits=True)).shape == (2, 5)


def test_a_weights_file_is_loaded_into_the_backbone(tmp_path):
    source = timm.create_model("gmlp_s16_224", num_classes=1000).eval()
    safetensors.torch.save_file(source.state_dict(), tmp_path / "gmlp.safetensors")
    model, x = (
        freqdg.create_model("famlp_s", 7, weights=tmp_path / "gmlp.safetensors").eval(),
        torch.randn(1, 3, 224, 224),
    )
    assert error(model.forward_features(x), source.forward_features(x)) < 1e-4


def test_weights_that_fail_to_load_are_an_error(tmp_path):
    (tmp_path / "bad.pth").write_text("not weights")
    with pytest.raises(UserError, match=r"could not load .*bad\.pth"):
        freqdg.create_model("ffdi_resnet18", 7, weights=tmp_path / "bad.pth")
    with pytest.raises(UserError, match="needs a GFNet checkpoint"):
        freqdg.create_model("famlp_gf_s", 7)


def test_wrong_backbones_are_explained():
    with pytest.raises(UserError, match="no backbone 'resnet19'"):
        freqdg.create_model("resnet19", 7)
    with pytest.raises(UserError, match="FFDI needs a convolutional backbone"):
        freqdg.create_model("ffdi_deit_tiny_patch16_224", 7, pretrained=False)


def test_a_gfnet_checkpoint_loads_and_is_resampled(tmp_path):
    source = GFNet(1000, 64, 16, depth=1)
    mask = torch.nn.init.normal_(source.blocks[0].filter.weight)
    state = {name.replace("filter.weight", "filter.complex_weight"): x for name, x in source.state_dict().items()}
    torch.save({"model": state, "args": argparse.Namespace(lr=1)}, tmp_path / "gfnet.pth")
    same, larger = GFNet(7, 64, 16, depth=1), GFNet(7, 128, 16, depth=1)
    for model in (same, larger):
        load_weights(model, tmp_path / "gfnet.pth")
        model.add_enhancement(8, 2)
    block, x = source.blocks[0], torch.randn(2, 16, 16)
    filtered = oracles.spectral_filter(block.norm1(x).view(2, 4, 4, 16), mask, (1, 2)).view(2, 16, 16)
    assert error(same.blocks[0](x), x + block.mlp(block.norm2(filtered))) < 1e-5
    grid = x.view(2, 4, 4, 16)  # a periodic input cannot tell the two sizes apart
    assert error(larger.blocks[0].filter(grid.repeat(1, 2, 2, 1))[:, :4, :4], block.filter(grid)) < 1e-5
    assert larger(torch.randn(1, 3, 128, 128)).shape == (1, 7)


def test_a_hierarchical_gfnet_checkpoint_loads_under_its_public_names(tmp_path):
    state = {"pos_embed": torch.randn(1, 16, 8), "norm.weight": torch.rand(16), "norm.bias": torch.randn(16)}
    for stage, (side, wide, before) in enumerate([(4, 8, (3, 4, 4)), (2, 16, (8, 2, 2))]):
        shapes = {f"patch_embed.{stage}.proj.weight": (wide, *before), f"patch_embed.{stage}.proj.bias": (wide,)}
        own = {"filter.complex_weight": (side, side // 2 + 1, wide, 2), "mlp.fc1.bias": (4 * wide,)}
        own |= {"mlp.fc1.weight": (4 * wide, wide), "mlp.fc2.weight": (wide, 4 * wide)}
        own |= dict.fromkeys(
            ("gamma", "mlp.fc2.bias", "norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"), (wide,)
        )
        shapes |= {f"blocks.{stage}.0.{name}": shape for name, shape in own.items()}
        state |= {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    torch.save({"model": state}, tmp_path / "h.pth")
    model, larger = (HierarchicalGFNet(7, size, 8, (1, 1), 1e-3) for size in (16, 32))
    load_weights(model, tmp_path / "h.pth"), load_weights(larger, tmp_path / "h.pth")

    def layer(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    x = images = torch.randn(2, 3, 16, 16)
    for stage, stride in enumerate((4, 2)):
        at, x = f"blocks.{stage}.0", F.conv2d(x, *layer(f"patch_embed.{stage}.proj"), stride).permute(0, 2, 3, 1)
        x = x if stage else x + state["pos_embed"].view(4, 4, 8)
        y = F.layer_norm(x, x.shape[3:], *layer(f"{at}.norm1"), 1e-6)
        y = oracles.spectral_filter(y, state[f"{at}.filter.complex_weight"], (1, 2))
        y = F.linear(F.layer_norm(y, x.shape[3:], *layer(f"{at}.norm2"), 1e-6), *layer(f"{at}.mlp.fc1"))
        x = (x + state[f"{at}.gamma"] * F.linear(F.gelu(y), *layer(f"{at}.mlp.fc2"))).permute(0, 3, 1, 2)
    assert error(model.forward_features(images), F.layer_norm(x.flatten(2).mT, [16], *layer("norm"), 1e-6)) < 1e-5
    assert larger(torch.randn(1, 3, 32, 32)).shape == (1, 7)
