import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import freqdg
from freqdg.benchmark.measure import peak_mib
from freqdg.ops import bilinear_classify, bilinear_pool, dispatch
from tests import oracles
from tests.oracles import DTYPES, assert_matches, error


def features(batch, channels_a, channels_b, spatial, dtype=torch.float32, signed=False):
    tensors = [torch.randn(batch, channels, *spatial) for channels in (channels_a, channels_b)]
    return [(x if signed else x.relu() + 0.01 * (x > -0.5)).to(dtype) for x in tensors]


def check(device, a, b, classes, **options):
    if classes > 8 and (device, dispatch.requested()) == ("cuda", "native"):
        pytest.skip("the CUDA module leaves more than 8 classes to Triton")
    if not classes:
        return assert_matches(bilinear_pool, oracles.bilinear_pool, [a, b], device, **options)
    head = [torch.randn(classes, a.shape[1] * b.shape[1]), torch.randn(classes)]
    return assert_matches(bilinear_classify, oracles.bilinear_classify, [a, b, *head], device, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [0, 7, 65])
def test_usual_shapes_match_float64(target, dtype, classes):
    batch, channels = (3, 32) if target.interpreted else (48, 512) if target.device == "cuda" else (4, 512)
    check(target.device, *features(batch, channels, channels, (7, 7), dtype), classes)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize(
    ("batch", "ca", "cb", "spatial"), [(1, 2, 3, (2,)), (19, 33, 5, (3, 3)), (2, 7, 70, (2, 3, 4)), (2, 9, 6, (15, 14))]
)
def test_shapes_that_fill_no_tile(target, classes, batch, ca, cb, spatial):
    check(target.device, *features(batch, ca, cb, spatial, signed=True), classes)


def test_bfloat16_with_an_odd_count_of_positions_over_several_blocks(target):
    check(target.device, *features(2, 70, 9, (199,), torch.bfloat16), 3)


@pytest.mark.parametrize(("batch", "ca", "cb", "classes"), [(53, 70, 80, 17), (50, 65, 67, 2), (2, 130, 600, 7)])
def test_sums_continue_across_slabs_panels_and_threads(target, threads, batch, ca, cb, classes):
    if target.interpreted:
        pytest.skip("these are the CPU kernel's divisions")
    for count in (1, 3):
        threads(count)
        check(target.device, *features(batch, ca, cb, (17,)), classes)


@pytest.mark.parametrize(("batch", "ca", "cb", "classes"), [(1, 9, 20, 25), (53, 70, 80, 24), (7, 65, 67, 131)])
def test_bfloat16_pairs_of_classes_and_of_samples(target, threads, batch, ca, cb, classes):
    if not target.isa:
        pytest.skip("these are the CPU kernel's paired products")
    for count in (1, 3):
        threads(count)
        check(target.device, *features(batch, ca, cb, (5,), torch.bfloat16, signed=True), classes)


@pytest.mark.parametrize("classes", [3, 25])
def test_rounding_to_bfloat16_loses_no_nan(target, classes):
    if not target.isa:
        pytest.skip("these are the CPU kernel's paired products")
    a, b = (x.requires_grad_() for x in features(2, 6, 5, (4,), torch.bfloat16))
    weight = torch.randn(classes, 30)
    weight.view(torch.int32)[1, 7] = 0x7FFFFFFF  # the NaN that GPUs make; adding to its bits would give a zero
    out = bilinear_classify(a, b, weight)
    assert out[:, 1].isnan().all() and out[:, ::2].isfinite().all()
    assert all(grad.isnan().any() for grad in torch.autograd.grad(out.sum(), [a, b]))


def test_hundreds_of_classes(target):
    check(target.device, *features(3, 9, 20, (4,)), 345)


def test_no_spatial_axes_and_another_eps(target):
    check(target.device, *features(3, 9, 20, (), signed=True), 4, eps=1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_signed_inputs_keep_their_gradient_where_sums_cancel(target, dtype):
    a, b = (x.double() for x in features(2, 8, 8, (49,), signed=True))
    b[:, 0] -= a[:, 0] * ((a[:, 0] * b[:, 0]).sum(1) / a[:, 0].square().sum(1))[:, None]  # m[0, 0] is rounding error
    check(target.device, a.to(dtype), b.to(dtype), 3)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize(
    ("dtype", "scale_a", "scale_b"),
    [
        (torch.float32, 1e25, 1e25),
        (torch.float32, 1e-25, 1e-25),
        (torch.bfloat16, 1e30, 1e-30),
        (torch.float16, 1e3, 1e-3),
    ],
)
def test_extreme_magnitudes_stay_in_range(target, classes, dtype, scale_a, scale_b):
    a, b = ((torch.rand(2, 6, 9) + 0.1) * scale for scale in (scale_a, scale_b))
    check(target.device, a.to(dtype), b.to(dtype), classes)


def test_float16_products_beyond_its_range(target):
    a, b = (x.mul(9000).half().to(target.device) for x in features(2, 6, 5, (9,)))
    assert error(bilinear_pool(a, b), oracles.bilinear_pool(oracles.wide(a), oracles.wide(b))) < 3e-3


def test_a_zero_feature_is_zero_and_passes_no_gradient(target):
    a, b = (x.to(target.device) for x in features(2, 6, 5, (4,)))
    a[0] = 0
    weight, bias = torch.randn(3, 30, device=target.device), torch.randn(3, device=target.device)
    for op, head, expected in ((bilinear_pool, [], torch.zeros(30)), (bilinear_classify, [weight, bias], bias.cpu())):
        out = op(a.requires_grad_(), b.requires_grad_(), *head)
        assert torch.equal(out[0].cpu(), expected)
        for grad in torch.autograd.grad(out, [a, b], torch.randn_like(out)):
            assert not grad[0].any() and grad[1].any() and grad.isfinite().all()


def test_exact_zeros_before_the_root(target):
    a, b = features(2, 6, 5, (4,))
    a[:, 0], a[:, 1, :2], b[:, 1, 2:] = 0, 0, 0
    check(target.device, a, b, 3)


def test_the_same_tensor_twice(target):
    x = features(2, 6, 6, (4,))[:1]
    assert_matches(lambda x: bilinear_pool(x, x), lambda x: oracles.bilinear_pool(x, x), x, target.device)


@settings(max_examples=10)
@given(
    st.integers(1, 5),
    st.integers(2, 70),
    st.integers(2, 40),
    st.integers(2, 20),
    st.integers(0, 9),
    st.sampled_from(DTYPES),
)
def test_random_shapes(target, batch, ca, cb, positions, classes, dtype):
    check(target.device, *features(batch, ca, cb, (positions,), dtype, signed=True), classes)


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("classes", [0, 5])
@pytest.mark.parametrize(("batch", "ca", "cb", "positions"), [(1, 200, 600, 9), (29, 130, 70, 9), (9, 40, 300, 900)])
def test_any_thread_count_and_several_slabs(threads, count, classes, batch, ca, cb, positions):
    threads(count)
    with freqdg.backend("native"):
        check("cpu", *features(batch, ca, cb, (positions,)), classes)


@pytest.mark.skipif(sys.platform != "linux" or "libasan" in os.environ.get("LD_PRELOAD", ""), reason="it reads /proc")
def test_classification_touches_far_less_memory_than_the_feature_scratch_included():
    a, b = (x.requires_grad_() for x in features(256, 512, 512, (4,)))
    weight, feature_mib = torch.randn(2, 512 * 512, requires_grad=True), 256
    bilinear_classify(a[:1], b[:1], weight).sum().backward()  # whatever a first call imports
    assert peak_mib(lambda: bilinear_classify(a, b, weight).sum().backward(), a.device) < feature_mib / 8
    assert peak_mib(lambda: bilinear_pool(a, b), a.device) > feature_mib * 0.9


def test_auto_keeps_a_feature_that_is_small_beside_the_inputs(ran):
    for positions in (4, 3):
        check("cpu", *features(3, 16, 16, (positions,), signed=True), 5)
    assert [op for op, _ in ran[::2]] == ["bilinear_pool", "bilinear_classify"]


@pytest.mark.parametrize("scale", [1, 1e-4, 1e-20, 1e15])
def test_pooling_recovers_its_products_from_the_output_at_any_ratio_to_eps(target, scale):
    a, b = features(2, 9, 70, (33,), signed=True)
    check(target.device, a * scale, b * min(scale * 1e8, 1), 0)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channels_last_features_over_several_tiles(target, classes, dtype):
    if not target.isa:
        pytest.skip("only the CPU kernel reads them in place")
    a, b = (x.contiguous(memory_format=torch.channels_last) for x in features(2, 67, 130, (5, 7), dtype))
    check("cpu", a, b, classes)


def test_logits_may_be_changed_in_place():
    a, b = (x.requires_grad_() for x in features(2, 3, 3, (4,)))
    weight = torch.randn(2, 9)
    doubled = torch.autograd.grad(bilinear_classify(a, b, weight).mul_(2).sum(), a)[0]
    torch.testing.assert_close(doubled, 2 * torch.autograd.grad(bilinear_classify(a, b, weight).sum(), a)[0])


A, WEIGHT = torch.ones(2, 3, 4), torch.ones(5, 9)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((A, torch.ones(3, 3, 4), WEIGHT), ValueError, r"b has shape \[3, 3, 4\].*\[2, 3, 4\]"),
        ((A, torch.ones(2, 3, 2, 2), WEIGHT), ValueError, "spatial sizes"),
        ((A, A.half(), WEIGHT), TypeError, "b has dtype torch.float16.*torch.float32"),
        ((A, A, torch.ones(9, 5)), ValueError, r"weight has shape \[9, 5\].*\[classes, 9\]"),
        ((A, A, WEIGHT, torch.ones(1)), ValueError, r"bias has shape \[1\].*\[5\]"),
        ((A, A, WEIGHT.to("meta")), ValueError, "weight is on device meta"),
        ((A, A, WEIGHT, None, 0.0), ValueError, "eps is 0.0.*positive"),
        ((A[..., :0], A[..., :0], WEIGHT), ValueError, "at least one spatial position"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        bilinear_classify(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("signed", [False, True])
def test_the_sign_root_with_dead_channels_and_an_eps_that_shows(target, dtype, signed):
    a, b = (torch.randn(2, channels, 33) if signed else torch.rand(2, channels, 33) for channels in (9, 12))
    a[:, 3] = 0
    pair, options = [a.to(dtype), b.to(dtype)], {"eps": 0.05, "sign_root": True}
    oracles.assert_matches(bilinear_pool, oracles.bilinear_pool, pair, target.device, **options)
    oracles.assert_matches(
        bilinear_classify, oracles.bilinear_classify, [*pair, torch.randn(3, 108)], target.device, **options
    )


@pytest.mark.parametrize(("classes", "dtype"), [(3, torch.float32), (3, torch.bfloat16), (11, torch.float32)], ids=str)
def test_a_feature_in_several_slabs_with_a_short_last_one(target, monkeypatch, classes, dtype):
    if target.backend != "triton":
        pytest.skip("these are Triton's divisions")
    monkeypatch.setattr("freqdg.kernels.bilinear.SLAB_ELEMENTS", 1)
    check(target.device, *features(3, 140, 9, (5,), dtype), classes)
