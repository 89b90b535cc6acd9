from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F

import freqdg
from freqdg.errors import UserError
from freqdg.nn.resample import resample_tokens
from freqdg.training.stepper import Stepper
from tests.runs import assert_identical, batch, interrupt_at, metrics, stepper_for, train

VIT = {"method": "famlp", "backbone": "test_vit", "image_size": 128, "optimizer": "adamw"}


@pytest.mark.parametrize("settings", [VIT, {"backbone": "test_resnet", "image_size": 128}], ids=["famlp", "ffdi"])
def test_the_first_steps_see_antialiased_images_of_half_the_size(settings):
    stepper, images, seen = stepper_for(**settings, small_first=0.2), batch(128), []
    stepper.method.augment.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    for step in range(3):
        stepper.step(step, images)
    assert [x.shape[-1] for x in seen] == [64, 64, 128]
    tent = torch.tensor([1.0, 3, 3, 1]) / 8
    inner = F.conv2d(images.images[..., 1:, 1:], torch.outer(tent, tent).expand(3, 1, 4, 4), stride=2, groups=3)
    torch.testing.assert_close(seen[0][..., 1:-1, 1:-1], inner)


@pytest.mark.parametrize("backbone", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_a_vit_acts_as_timms_dynamic_one_and_is_unchanged_at_full_size(backbone):
    model = stepper_for(method="erm", backbone=backbone, image_size=64, small_first=1).model.eval()
    for size, dynamic in (32, True), (64, False):
        peer = timm.create_model(backbone, num_classes=2, img_size=64, dynamic_img_size=dynamic).eval()
        peer.load_state_dict(model.state_dict())
        assert torch.equal(model(images := batch(size).images), peer(images))


def test_the_full_grid_gets_the_convolution_that_was_trained(monkeypatch):
    stepper = stepper_for(**VIT, small_first=1, teacher=False)
    unconfined = deepcopy(stepper.method)
    loose = Stepper(unconfined, stepper.world)
    monkeypatch.setattr(loose.half_size, "confine_masks", lambda: None)
    images = batch(128)
    stepper.step(0, images), loose.step(0, images)
    confined, free = (s.model.blocks[0].fourier_filter.weight.detach() for s in (stepper, loose))
    torch.testing.assert_close(resample_tokens(confined, 16), resample_tokens(free, 16))

    def beyond_the_small_grid(mask):
        return torch.fft.ifft(torch.view_as_complex(mask), dim=0)[20:45].abs().max()  # three or four rows away

    assert beyond_the_small_grid(confined) < 1e-7 and beyond_the_small_grid(free) > 1e-5


@pytest.mark.parametrize("backbone", ["famlp_digits", "famlp_gf_ti"])
def test_a_backbone_of_one_size_is_refused(backbone):
    with pytest.raises(UserError, match=f"small_first cannot act on {backbone}"):
        stepper_for(method="famlp", backbone=backbone, small_first=0.5)


def test_a_run_resumes_to_the_same_bits_and_stores_a_model_of_the_full_size(data, tmp_path, monkeypatch, capsys):
    settings = VIT | {"image_size": 64, "pretrained": False, "small_first": 0.7, "average_from": 0.3, "evaluations": 3}
    train(data, tmp_path / "whole", **settings)
    assert "at 64 px, the first 4 at 32," in capsys.readouterr().out
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 3)
        train(data, tmp_path / "resumed", **settings)
    train(data, tmp_path / "resumed", **settings)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
    assert len(metrics(tmp_path / "whole")) == 9
    assert freqdg.load_model(tmp_path / "whole")(torch.rand(1, 3, 64, 64)).shape == (1, 3)
