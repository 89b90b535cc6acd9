"""Calls that start from an earlier call's plan."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import freqdg
from freqdg.ops import bilinear_pool, choice, dispatch, low_rank_project, plan, spectral_filter
from tests import oracles
from tests.ops.samples import SAMPLES, each_op, loss

PLANE = SAMPLES["plane"]


@each_op
def test_a_later_call_chooses_nothing_and_is_right_on_its_own_values(sample, monkeypatch, ran):
    with freqdg.backend("native"):  # under `auto`, the CPU classifier would keep so small a feature
        sample(*sample.inputs())
        monkeypatch.delattr(dispatch, "resolve")
        sample.check(sample.make(3))
    assert ran == [(sample.name + suffix, "native") for suffix in ("", "", "_backward")]


@each_op
def test_checkpointing_recomputes_from_the_plan_that_its_forward_made(sample):
    inputs = sample.inputs()
    found = torch.autograd.grad(loss(checkpoint(sample, *inputs, use_reentrant=False)), inputs)
    assert_close(found, torch.autograd.grad(loss(sample(*inputs)), inputs), rtol=0, atol=0)


def test_a_plan_serves_only_its_own_strides_dtypes_options_and_back_end(ran):
    x, mask = torch.randn(2, 8, 6, 6), torch.randn(6, 4, 2)
    for given in (x, x.mT, x.contiguous(memory_format=torch.channels_last), x.half(), x):
        for dim in ((-2, -1), [-2, -1]):
            oracles.assert_matches(spectral_filter, oracles.spectral_filter, [given, mask], dim=dim)
    oracles.assert_matches(spectral_filter, oracles.spectral_filter, [x, mask[:, :1]], dim=(-2, -1))
    oracles.assert_matches(spectral_filter, oracles.spectral_filter, [x, mask[:, :1]], dim=(-2, -3))
    with freqdg.backend("reference"):
        spectral_filter(x, mask, dim=(-2, -1))
    assert ran[-1] == ("spectral_filter", "reference")


@pytest.mark.parametrize("rank", [True, 1.0])
def test_an_equal_value_of_another_type_is_still_refused(rank):
    low_rank_project(x := torch.randn(2, 5, 4), 1)
    with pytest.raises(TypeError, match="rank must be an integer"):
        low_rank_project(x, rank)


def test_a_rank_that_is_a_tensor_is_read_at_every_call():
    x, rank = torch.randn(2, 5, 4), torch.tensor(1)
    for value in (1, 2):
        assert_close(low_rank_project(x, rank.fill_(value)), low_rank_project(x, value))


def test_an_input_replaced_before_the_backward_reaches_no_kernel():
    x, mask = PLANE.inputs()
    out = PLANE(x, mask)
    mask.data = mask.data.half()
    with pytest.raises(ValueError, match=r"mask is .*float16"):
        out.sum().backward()


def test_a_slice_may_be_overwritten_by_its_own_result():
    def gradient(filtered, pooled):
        h = x * 2
        h[:, :8] = filtered(h[:, :8], mask)
        total = loss(pooled(crop := h[..., 1:-1, 1:-1], crop))
        total = total + loss(h.mul_(3))
        return torch.autograd.grad(total, x)[0]

    x, mask = torch.rand(2, 16, 5, 6, requires_grad=True), torch.rand(5, 4, 2)
    expected = gradient(
        lambda x, mask: spectral_filter(x.clone(), mask), lambda a, b: bilinear_pool(a.clone(), b.clone())
    )
    assert_close(gradient(spectral_filter, bilinear_pool), expected)


def test_no_gradient_stays_none():
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    x, mask = PLANE.inputs()
    (Stop.apply(PLANE(x, mask)) + x).sum().backward()
    assert mask.grad is None


def test_compiled_autograd_traces_a_planned_calls_backward():
    inputs = PLANE.inputs()
    expected, total = torch.autograd.grad(loss(PLANE(*inputs)), inputs), loss(PLANE(*inputs))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward()
    assert_close(tuple(x.grad for x in inputs), expected)


def test_plans_hold_no_tensor_and_are_bounded(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PLANS", 2)
    for batch in (1, 2, 3):
        PLANE(*(inputs := PLANE.inputs(batch)))
    alive = [weakref.ref(x) for x in inputs]
    del inputs
    gc.collect()
    assert len(choice.plans) == 1 and not any(x() is not None for x in alive)
