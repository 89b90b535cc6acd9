import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from freqdg.models import build_model
from freqdg.training.config import Config
from freqdg.training.hardware import World
from freqdg.training.methods import build_method, consistency_ramp
from freqdg.training.stepper import Stepper
from tests import oracles
from tests.ops.test_frequency_split import low_pass

PLAIN, MIXED, LABELS = (
    torch.tensor([[1.0, 3.0], [2.0, -4.0]]),
    torch.tensor([[0.0, 5.0], [1.0, 1.0]]),
    torch.tensor([1, 0]),
)


def softmax(logits, temperature=1):
    exponentials = np.exp(np.array(logits.tolist()) / temperature)
    return exponentials / exponentials.sum(1, keepdims=True)


def cross_entropy(logits):
    return -np.log(softmax(logits)[[0, 1], [1, 0]]).mean()


def kl(first, second):
    p, q = softmax(first, 10), softmax(second, 10)
    return (p * np.log(p / q)).sum() / 2


def teacher_method(**settings):
    """The student's logits are its inputs, and the teacher's are three times its own."""
    student = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(student.weight)
    method = build_method(student, Config(backbone="famlp_digits", **settings), 2)
    method.teacher.weight *= 3
    return method


def test_famlp_loss():
    losses = teacher_method(method="famlp")(LABELS, PLAIN, MIXED, torch.tensor(2.0))
    assert losses["loss"].item() == pytest.approx(cross_entropy(PLAIN) + 2 * kl(PLAIN, 3 * MIXED), rel=1e-5)


@pytest.mark.parametrize("settings", [{"method": "fact"}, {"method": "famlp", "both_views": True}])
def test_both_views_loss(settings):
    losses = teacher_method(**settings)(LABELS, PLAIN, MIXED, torch.tensor(2.0))
    expected = (cross_entropy(PLAIN) + cross_entropy(MIXED)) / 2 + 2 * (kl(3 * MIXED, PLAIN) + kl(3 * PLAIN, MIXED)) / 2
    assert losses["loss"].item() == pytest.approx(expected, rel=1e-5)


def test_the_consistency_weight_ramps_over_the_first_tenth():
    assert [consistency_ramp(p) for p in (0, 0.05, 0.1, 0.7)] == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1])
    assert teacher_method(method="famlp").views(torch.rand(2, 3, 8, 8), 0.05)[2].item() == pytest.approx(
        2 * math.exp(-1.25)
    )


@pytest.mark.parametrize(("step", "expected"), [(0, 1), (1, 2), (3, 2.5), (10**6, 2.999)])
def test_the_teacher_is_a_warmed_up_running_average(step, expected):
    method = teacher_method(method="famlp")
    method.after_step(step)
    assert method.teacher.weight[0, 0].item() == pytest.approx(expected)


def digits_method(**settings):
    config = Config(**{"backbone": "digits_cnn", "image_size": 32, "precision": "float32", **settings})
    return build_method(build_model(config.model_spec(2), False), config, 2), config


def test_ffdi_loss():
    method, _ = digits_method(auxiliary_weight=0.25, radius=21)  # 3 at 32 pixels
    images, low, high = method.views(torch.rand(2, 3, 32, 32), 0)
    assert oracles.error(low, low_pass(images, 3)) < 1e-5
    features, head = method.model.disentangle(images), method.model.classifier
    main = cross_entropy(16 * oracles.bilinear_pool(features["high"], features["low"]) @ head.weight.T + head.bias)
    extra = 0
    for band, target in (("high", images - low), ("low", low)):
        auxiliary = method.auxiliary[band]
        extra += cross_entropy(F.linear(features[band].mean((2, 3)), auxiliary.weight, auxiliary.bias))
        extra += (method.decoders[band](features[band]) - target).square().mean().item()
    assert method(LABELS, images, low, high)["loss"].item() == pytest.approx(main + 0.25 * extra, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"high": False}, {"cross_entropy", "auxiliary_low", "reconstruction_low"}),
        ({"high": False, "low": False}, set()),
        ({"method": "famlp", "backbone": "famlp_digits", "lre": False, "teacher": False}, set()),
        ({"method": "famlp", "backbone": "famlp_digits", "lff": False}, {"cross_entropy", "consistency"}),
    ],
)
def test_ablations_train_every_parameter_that_they_have(settings, terms):
    method, config = digits_method(**settings)
    losses = Stepper(method, config, 10, World(torch.device("cpu"))).step(0, torch.rand(2, 3, 32, 32), LABELS)
    assert set(losses) == {"loss", *terms}
    assert all(p.grad is not None for p in method.parameters() if p.requires_grad)


def test_rates_follow_their_groups_and_schedule_and_filters_do_not_decay():
    settings = {
        "method": "famlp",
        "backbone": "famlp_digits",
        "rates": {"filter": 0.5, "classifier": 0.2},
        "drops": [0.5, 0.8],
    }
    method, config = digits_method(**settings)
    stepper = Stepper(method, config, 10, World(torch.device("cpu")))
    assert [stepper.rate_factor(step) for step in (4, 5, 8)] == pytest.approx([1, 0.1, 0.01])
    stepper.step(5, torch.rand(2, 3, 32, 32), LABELS)
    groups = {
        p: (group["lr"], group["weight_decay"]) for group in stepper.optimiser.param_groups for p in group["params"]
    }
    assert groups[method.model.blocks[0].fourier_filter.weight] == pytest.approx((0.05, 0))
    assert groups[method.model.head.weight] == pytest.approx((0.02, 5e-4))
    assert groups[method.model.stem.proj.weight] == pytest.approx((1e-4, 5e-4))


def test_a_channels_last_update_is_plain_sgd():
    method, config = digits_method(learning_rate=0.1)
    stepper = Stepper(method, config, 10, World(torch.device("cpu")))
    before = [p.detach().clone() for p in method.parameters()]
    stepper.step(0, torch.rand(2, 3, 32, 32), LABELS)
    for old, new in zip(before, method.parameters(), strict=True):
        torch.testing.assert_close(new, old - 0.1 * (new.grad + 5e-4 * old))
