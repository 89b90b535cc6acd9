"""Filters in other people's models."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import timm
import timm.optim
import torch
import torchvision.models as vision
from torch import nn

from freqdg import add_fourier_filters
from freqdg.errors import UserError
from freqdg.nn import AdaptiveFourierFilter, BilinearClassifier, SpectralFilter
from tests.oracles import error

SWIN = {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 2]}
# Each with the (tokens, channels) of its first and last filters, on 32 pixels.
MODELS = {
    "convnext": (lambda: timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)), (64, 8), (1, 32)),
    "swin": (lambda: timm.models.SwinTransformer(32, window_size=4, **SWIN), (64, 12), (16, 24)),
    "resnet features": (lambda: timm.create_model("resnet10t", features_only=True), (64, 64), (4, 256)),
    "vision resnet": (lambda: vision.ResNet(vision.resnet.BasicBlock, [1] * 4), (64, 64), (4, 256)),
    "vision vit": (lambda: vision.VisionTransformer(32, 8, 2, 2, 16, 16), (16, 16), (16, 16)),
    "vision swin": (lambda: vision.SwinTransformer([4, 4], window_size=[4, 4], **SWIN), (64, 12), (16, 24)),
    "vision convnext": (lambda: vision.ConvNeXt([vision.convnext.CNBlockConfig(8, None, 2)]), (64, 8), (64, 8)),
}


def filters(model):
    return [module for module in model.modules() if isinstance(module, AdaptiveFourierFilter)]


def stirred(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def last(out):
    return out[-1] if isinstance(out, list) else out


@pytest.mark.parametrize("name", MODELS)
def test_blocks_are_found_and_nothing_changes_until_the_filters_train(name):
    make, *ends = MODELS[name]
    model, x = stirred(make()), torch.randn(2, 3, 32, 32)
    before, state = last(model(x)), copy.deepcopy(model.state_dict())
    add_fourier_filters(model.train(), 32)
    assert model.training and all(torch.equal(model.state_dict()[key], value) for key, value in state.items())
    assert [(f.tokens, f.channels) for f in (filters(model)[0], filters(model)[-1])] == ends
    assert error(last(model.eval()(x)), before) < 1e-4
    masks = {name for name, _ in model.named_parameters() if name.endswith("fourier_filter.weight")}
    assert len(masks) == len(filters(model)) and masks <= model.no_weight_decay()
    changed = last(stirred(model)(x))
    changed.square().sum().backward()
    assert all(f.weight.grad.any() for f in filters(model))
    if name != "resnet features":
        assert error(torch.fx.symbolic_trace(model)(x), changed) < 1e-5


def test_timms_optimiser_feature_extractor_and_pickling_take_the_result():
    model = add_fourier_filters(timm.create_model("deit_tiny_patch16_224", img_size=32, depth=2))
    model, x = pickle.loads(pickle.dumps(stirred(model))), torch.randn(2, 3, 32, 32)
    groups = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    assert (decay[filters(model)[0].weight], decay[model.pos_embed], decay[model.head.weight]) == (0, 0, 0.1)
    extractor = timm.models.create_feature_extractor(model, ["blocks.0.fourier_filter", "norm"])
    assert error(extractor(x)["norm"], model.forward_features(x)) < 1e-5


def test_fx_keeps_our_modules_and_ops_whole():
    model, x = stirred(nn.Sequential(SpectralFilter((4, 4)), BilinearClassifier(3, 3, 2))), torch.rand(2, 3, 4, 4)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
    residual = type("Residual", (SpectralFilter,), {"forward": lambda self, x: x + SpectralFilter.forward(self, x)})
    with pytest.raises(torch.fx.proxy.TraceError, match="inside a Residual"):
        torch.fx.symbolic_trace(nn.Sequential(residual((4, 4))))


@pytest.mark.parametrize("prefix", [0, 1, 5])
def test_class_tokens_are_told_from_a_grid_that_is_not_square(prefix):
    class Tokens(nn.Module):
        def forward(self, images):
            return torch.zeros(1, prefix + 4 * 5, 8)

    model = add_fourier_filters(
        nn.Sequential(Tokens(), nn.Linear(8, 8)), target_modules="1", example_inputs=torch.ones(1, 3, 32, 40)
    )
    assert filters(model)[0].tokens == 20


@torch.no_grad()
def test_an_encoder_with_padding_runs_in_inference():
    model, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval(),
        torch.randn(2, 6, 8),
    )
    padding = (torch.arange(6) > 3).expand(2, 6)
    before = model(x, src_key_padding_mask=padding)
    add_fourier_filters(model, target_modules=["0"], example_inputs=x)
    assert error(model(x, src_key_padding_mask=padding)[:, :4], before[:, :4]) < 1e-4


def test_hugging_face_models_by_the_names_of_their_layers(monkeypatch):
    # The checkout's `kernels` folder would pass for Hugging Face's package of that name.
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not Path(path, "kernels", "volumes.py").exists()])
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    vit = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **small))
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, **small))
    words, layers = {"input_ids": torch.randint(9, (2, 10))}, r".*layers?\.\d+"
    for model, inputs, example, tokens in (
        (vit, {"pixel_values": torch.randn(2, 3, 32, 32)}, None, 16),
        (bert, words, words, 10),
    ):
        before = model.eval()(**inputs).last_hidden_state
        add_fourier_filters(model, 32, target_modules=layers, example_inputs=example)
        assert [f.tokens for f in filters(model)] == [tokens] * 2 and error(
            model(**inputs).last_hidden_state, before
        ) < 1e-4
    gpt = transformers.GPT2Model(transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2))
    with pytest.raises(UserError, match=r"h\.0 is causal"):
        add_fourier_filters(gpt, target_modules=["h.0"], example_inputs=words)


def test_a_batch_that_comes_second_is_not_mixed():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 1, enable_nested_tensor=False)
    x = torch.randn(6, 3, 8)
    stirred(add_fourier_filters(model, target_modules=["0"], example_inputs=x))
    assert filters(model)[0].tokens == 6 and error(model(x)[:, :1], model(x[:, :1])) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"target_modules": ["layer1.0", "blocks"]},
            "has 'blocks', which names no module. Its modules include layer1.0",
        ),
        ({"target_modules": "layer1"}, "a Sequential; name the modules inside"),
        ({"target_modules": "("}, "target_modules is"),
        ({"target_modules": ["fc"]}, r"fc takes \[1, 512\]"),
        ({"example_inputs": torch.ones(1, 5, 8, 8)}, r"does not run on \[1, 5, 8, 8\]"),
        ({"prefix": 99}, "prefix is 99"),
    ],
)
def test_a_faulty_request_is_named_and_changes_nothing(options, message):
    model = MODELS["vision resnet"][0]()
    with pytest.raises(UserError, match=message):
        add_fourier_filters(model, 32, **options)
    assert model.training and not filters(model) and not model.layer1[0]._forward_pre_hooks
