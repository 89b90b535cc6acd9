import math

import pytest
import torch

import freqdg
from freqdg.errors import UserError
from freqdg.training.stepper import Stepper
from tests.runs import assert_identical, batch, interrupt_at, stepper_for, train

FAMLP = {"method": "famlp", "backbone": "famlp_digits"}


def options(stepper):
    return {
        p: (group["lr"], group["weight_decay"]) for group in stepper.optimiser.param_groups for p in group["params"]
    }


def copies(module):
    return {name: x.clone() for name, x in module.state_dict().items()}


def changed(module, before):
    return {name for name, x in module.state_dict().items() if not torch.equal(x, before[name])}


def test_rates_follow_their_groups_and_schedule_and_filters_do_not_decay():
    stepper = stepper_for(**FAMLP, rates={"filter": 0.5, "classifier": 0.2}, drops=[0.1, 0.8])
    assert [stepper.rate_factor(step) for step in (0, 1, 7, 8)] == pytest.approx([1, 0.1, 0.1, 0.01])
    stepper.step(0, batch())
    model, found = stepper.model, options(stepper)
    assert found[model.blocks[0].fourier_filter.weight] == pytest.approx((0.05, 0))
    assert found[model.head.weight] == pytest.approx((0.02, 5e-4))
    assert found[model.stem.proj.weight] == found[model.stem.proj.bias] == pytest.approx((1e-4, 5e-4))


def test_a_cosine_starts_where_the_warm_up_ends():
    factors = list(map(stepper_for(schedule="cosine", warmup=0.2).rate_factor, (0, 1, 2, 4, 6, 10)))
    assert factors == pytest.approx([0.5, 1, 1, (1 + math.sqrt(0.5)) / 2, 0.5, 0])


def test_the_backbone_warms_up_when_it_joins_the_head():
    stepper, rates = stepper_for(method="erm", learning_rate=1e-3, drops=[], warmup=0.2, head_first=0.3), []
    head, body = stepper.model.get_classifier().weight, next(stepper.model.parameters())
    for step in range(6):
        rates.append([1e3 * options(stepper)[parameter][0] for parameter in (head, body)])
        stepper.step(step, batch())
    assert rates == [[0.5, 0], [1, 0], [1, 0], [1, 0.5], [1, 1], [1, 1]]


def test_a_channels_last_update_is_plain_sgd():
    stepper = stepper_for(learning_rate=0.1)
    before = [p.detach().clone() for p in stepper.method.parameters()]
    stepper.step(0, batch())
    for old, new in zip(before, stepper.method.parameters(), strict=True):
        torch.testing.assert_close(new, old - 0.1 * (new.grad + 5e-4 * old))


def test_adamw_decays_only_matrices_and_kernels():
    stepper = stepper_for(optimizer="adamw", learning_rate=0.1, weight_decay=0.5)
    before = [p.detach().clone() for p in stepper.method.parameters()]
    stepper.step(0, batch())
    for old, new in zip(before, stepper.method.parameters(), strict=True):
        torch.testing.assert_close(new, old * (0.95 if old.ndim > 1 else 1) - 0.1 * new.grad / (new.grad.abs() + 1e-8))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_clipping_bounds_the_unscaled_gradient(precision):
    stepper = stepper_for(method="erm", image_size=16, clip_norm=0.01, precision=precision)
    stepper.scaler = torch.amp.GradScaler("cpu", 64, enabled=precision == "float16")
    stepper.step(0, batch(16))
    assert torch.nn.utils.get_total_norm([p.grad for p in stepper.model.parameters()]) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("settings", [FAMLP, {}], ids=["famlp", "ffdi"])
def test_the_head_trains_first_and_the_rest_joins_it(settings):
    stepper = stepper_for(**settings, head_first=0.2, optimizer="adamw")
    before = copies(stepper.model)
    for step in range(2):
        stepper.step(step, batch())
    moved = {name.partition(".")[0] for name in changed(stepper.model, before)}
    assert moved == ({"head"} if settings else {"classifier", "disentanglers"})
    for step in range(2, 4):
        stepper.step(step, batch())
    assert changed(stepper.model, before) == before.keys()


def test_frozen_batch_norm_is_the_backbones_alone_and_outlasts_validation():
    stepper = stepper_for(backbone="resnet10t", freeze_batch_norm=True)
    before = copies(stepper.model)
    stepper.rehearse(batch()), stepper.step(0, batch())
    assert {name.partition(".")[0] for name in changed(stepper.model, before) if "running" in name} == {"disentanglers"}
    taught = stepper_for(method="fact", backbone="resnet10t", freeze_batch_norm=True).method
    assert taught.teacher.training and not taught.teacher.bn1.training
    with pytest.raises(UserError, match="cannot act on digits_cnn"):
        stepper_for(freeze_batch_norm=True)


def test_the_stored_model_is_the_mean_of_the_later_weights(data, tmp_path, monkeypatch):
    real, states = Stepper.step, []

    def step(self, i, batch):
        losses = real(self, i, batch)
        states.append(copies(self.method.model))
        return losses

    monkeypatch.setattr(Stepper, "step", step)
    train(data, tmp_path, method="ffdi", average_from=0.5, evaluations=1)
    for name, x in freqdg.load_model(tmp_path).state_dict().items():
        later = torch.stack([state[name] for state in states[3:]])
        torch.testing.assert_close(x, later.mean(0) if x.is_floating_point() else later[-1])


@pytest.mark.parametrize("stop", [3, 7])
def test_a_run_with_every_option_resumes_to_the_same_bits(data, tmp_path, monkeypatch, stop):
    settings = {"method": "groupdro", "optimizer": "adamw", "schedule": "cosine", "warmup": 0.3, "clip_norm": 1}
    settings |= {"head_first": 0.3, "average_from": 0.5, "steps": 10, "evaluations": 5, "learning_rate": 1e-3}
    train(data, tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, stop)
        train(data, tmp_path / "resumed", **settings)
    train(data, tmp_path / "resumed", **settings)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
