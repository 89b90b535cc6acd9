"""Calls that start from an earlier call's plan."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import freqdg
from freqdg.ops import choice, dispatch, low_rank_project, plan, spectral_filter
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


def test_plans_hold_no_tensor_and_are_bounded(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PLANS", 2)
    for batch in (1, 2, 3):
        PLANE(*(inputs := PLANE.inputs(batch)))
    alive = [weakref.ref(x) for x in inputs]
    del inputs
    gc.collect()
    assert len(choice.plans) == 1 and not any(x() is not None for x in alive)
