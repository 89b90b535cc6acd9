import pytest
import safetensors.torch
import timm
import torch

import freqdg
from freqdg.errors import UserError
from freqdg.models import ModelSpec, build_model
from freqdg.training.inference import save_model
from tests.oracles import error

VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def trained(model):
    """With no tensor left as it starts."""
    for tensor in model.state_dict().values():
        tensor += torch.rand_like(tensor) / 50 if tensor.is_floating_point() else 1
    return model.eval()


def assert_loaded(model, source, but=()):
    state = model.state_dict()
    assert all(torch.equal(state[name], x) for name, x in source.state_dict().items() if not name.startswith(but))


@pytest.fixture(scope="module")
def resnet():
    return trained(timm.create_model("resnet18"))


@pytest.mark.parametrize("prefix", ["", "backbone.", "module.encoder_q.", "_orig_mod."])
def test_every_tensor_loads_under_any_prefix(resnet, tmp_path, prefix):
    torch.save({"state_dict": resnet.state_dict(prefix=prefix), "epoch": 3}, tmp_path / "w.pth")
    assert_loaded(freqdg.create_model("ffdi_resnet18", 7, weights=tmp_path / "w.pth").extractor, resnet, "fc.")
    assert_loaded(freqdg.create_model("resnet18", 1000, weights=tmp_path / "w.pth"), resnet)


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        ("resnet18", "resnet34", r"it lacks layer1\.2\.conv1\.weight, .* more"),
        ("resnet34", "resnet18", r"no place for layer1\.2\."),
        ("seresnet18", "resnet18", r"no place for layer1\.0\.se\."),
        ("resnet18", "resnet26", r"other shapes for layer1\.0\.conv1\.weight \(\[64, 64, 3, 3\], not"),
        ("resnet18", VIT, "it lacks cls_token"),
    ],
)
def test_another_networks_file_is_refused_by_its_tensors_names(tmp_path, saved, wanted, message):
    safetensors.torch.save_file(timm.create_model(saved).state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=message) as caught:
        freqdg.create_model(wanted, 7, weights=tmp_path / "w.safetensors")
    assert len(str(caught.value)) < 1000


def test_a_file_of_two_networks_is_refused(resnet, tmp_path):
    torch.save(resnet.state_dict(prefix="student.") | resnet.state_dict(prefix="teacher."), tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"several such networks, under student\., teacher\."):
        freqdg.create_model("resnet18", 7, weights=tmp_path / "w.pth")


@pytest.mark.parametrize(
    "spec",
    [
        ModelSpec("resnet18", 3, 32, bands=("high", "low")),
        ModelSpec("digits_cnn", 3, 32, bands=("high", "low")),
        ModelSpec("famlp_digits", 3, 32, lff=True, lre=True),
        ModelSpec(VIT, 3, 32, lff=True, lre=True),
        ModelSpec("famlp_gf_s", 3, 32, lff=True, lre=True),
    ],
    ids=lambda spec: spec.backbone,
)
def test_a_runs_own_file_loads_whole_and_gives_way_to_another_head(spec, tmp_path):
    source, path = trained(build_model(spec, pretrained=False)), tmp_path / "model.safetensors"
    save_model(path, source, spec, ("a", "b", "c"))
    assert_loaded(build_model(spec, True, path), source)
    other = build_model(ModelSpec(**vars(spec) | {"num_classes": 5}), True, path)
    assert_loaded(other, source, ("head.", "classifier."))


def test_filters_are_resampled_for_another_size_and_named_where_there_is_no_place_for_them(tmp_path):
    spec = ModelSpec(VIT, 3, 32, lff=True, lre=True)
    source = build_model(spec, pretrained=False)
    source.blocks[0].fourier_filter.weight.data *= 0.5
    save_model(tmp_path / "model.safetensors", source, spec, ("a", "b", "c"))
    larger = freqdg.create_model(f"famlp_{VIT}", 3, image_size=64, weights=tmp_path / "model.safetensors")
    assert error(larger.blocks[0].fourier_filter(x := torch.randn(1, 16, 192)), x / 2) < 1e-5
    with pytest.warns(UserWarning, match=r"no place for blocks\.0\.fourier_filter"):
        freqdg.create_model(VIT, 3, image_size=32, weights=tmp_path / "model.safetensors")


def test_a_pretrained_mixer_at_another_size_gets_a_short_error(tmp_path):
    with pytest.raises(UserError, match=r"^the pretrained famlp_b .* only 224-pixel images, not 112.{,100}$"):
        freqdg.create_model("famlp_b", 7, image_size=112)
    safetensors.torch.save_file(timm.create_model("gmlp_ti16_224").state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=r"other shapes for blocks\.0\..{,500}$"):
        freqdg.create_model("gmlp_ti16_224", 7, image_size=112, weights=tmp_path / "w.safetensors")


def test_ffdi_takes_a_backbone_whose_channels_come_last():
    assert freqdg.create_model("ffdi_mambaout_femto", 7, pretrained=False)(torch.randn(2, 3, 64, 64)).shape == (2, 7)
