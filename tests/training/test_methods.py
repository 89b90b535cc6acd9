import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from freqdg.data.store import Batch
from freqdg.training.methods.fact import consistency_ramp
from tests import oracles
from tests.ops.test_frequency_split import low_pass
from tests.runs import batch, method_for, stepper_for

PLAIN, MIXED, BATCH = (
    torch.tensor([[1.0, 3.0], [2.0, -4.0]]),
    torch.tensor([[0.0, 5.0], [1.0, 1.0]]),
    Batch(None, torch.tensor([1, 0]), torch.tensor([0, 1])),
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
    method = method_for(student, backbone="famlp_digits", **settings)
    method.teacher.weight *= 3
    return method


def test_famlp_loss():
    losses = teacher_method(method="famlp")(BATCH, PLAIN, MIXED, torch.tensor(2.0))
    assert losses["loss"].item() == pytest.approx(cross_entropy(PLAIN) + 2 * kl(PLAIN, 3 * MIXED), rel=1e-5)


@pytest.mark.parametrize("settings", [{"method": "fact"}, {"method": "famlp", "both_views": True}])
def test_both_views_loss(settings):
    losses = teacher_method(**settings)(BATCH, PLAIN, MIXED, torch.tensor(2.0))
    expected = (cross_entropy(PLAIN) + cross_entropy(MIXED)) / 2 + 2 * (kl(3 * MIXED, PLAIN) + kl(3 * PLAIN, MIXED)) / 2
    assert losses["loss"].item() == pytest.approx(expected, rel=1e-5)


def test_the_consistency_weight_ramps_over_the_first_tenth():
    assert [consistency_ramp(p) for p in (0, 0.05, 0.1, 0.7)] == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1])
    assert teacher_method(method="famlp").views(batch(8), 0.05)[2].item() == pytest.approx(2 * math.exp(-1.25))


@pytest.mark.parametrize(("step", "expected"), [(0, 1), (1, 2), (3, 2.5), (10**6, 2.999)])
def test_the_teacher_is_a_warmed_up_running_average(step, expected):
    method = teacher_method(method="famlp")
    with torch.no_grad():
        method.after_step(step)
    assert method.teacher.weight[0, 0].item() == pytest.approx(expected)


@pytest.mark.parametrize(("weight", "relative"), [(1.0, False), (30.0, True)])
def test_ffdi_loss(weight, relative):
    method = method_for(
        auxiliary_weight=0.25, reconstruction_weight=weight, relative_reconstruction=relative, radius=21
    )
    images, low, high = method.views(batch(), 0)
    assert oracles.error(low, low_pass(images, 3)) < 1e-5  # the radius at 32 pixels
    features, head = method.model.disentangle(images), method.model.classifier
    main = cross_entropy(16 * oracles.bilinear_pool(features["high"], features["low"]) @ head.weight.T + head.bias)
    extra = 0
    for band, target in (("high", images - low), ("low", low)):
        auxiliary = method.auxiliary[band]
        extra += cross_entropy(F.linear(features[band].mean((2, 3)), auxiliary.weight, auxiliary.bias))
        power = target.square().mean().item() if relative else 1
        extra += weight * (method.decoders[band](features[band]) - target).square().mean().item() / power
    assert method(BATCH, images, low, high)["loss"].item() == pytest.approx(main + 0.25 * extra, rel=1e-5)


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
    losses = (stepper := stepper_for(**settings)).step(0, batch())
    assert set(losses) == {"loss", *terms}
    assert all(p.grad is not None for p in stepper.method.parameters() if p.requires_grad)


def test_groupdro_moves_its_weights_towards_the_worst_source_and_minimises_their_mean():
    method = method_for(torch.nn.Identity(), method="groupdro", group_rate=0.5)
    each = -np.log(softmax(PLAIN)[[0, 1], [1, 0]])
    for step in (1, 2):
        weights = softmax(0.5 * step * each[None])[0]
        assert method(BATCH, PLAIN)["loss"].item() == pytest.approx(weights @ each, rel=1e-5)
    alone = method(BATCH._replace(domains=torch.tensor([1, 1])), PLAIN)["loss"]  # the other source keeps its weight
    weights = softmax((each + np.array([0, 0.5 * each.mean()]))[None])[0]
    assert alone.item() == pytest.approx(weights[1] * each.mean(), rel=1e-5)


def test_filter_noise_reaches_the_student_and_not_the_teacher():
    method, x = method_for(method="famlp", backbone="famlp_digits", filter_noise=1.0), batch().images
    student, teacher = method.model.forward_features, method.teacher.forward_features
    expected = teacher(x)
    assert not all(torch.equal(student(x), expected) for _ in range(3))
    method.model.eval()
    assert all(torch.equal(network(x), expected) for network in (student, teacher) * 3)
