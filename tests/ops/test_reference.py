"""What the PyTorch route must do to stand in for a kernel on a GPU, as far as a CPU can show it."""

import pytest
import torch

import freqdg
from freqdg.benchmark.measure import tensor_peak_mib
from freqdg.nn import SpectralFilter
from freqdg.ops import bilinear_classify, bilinear_pool, dispatch, low_rank_project, spectral_filter
from freqdg.ops.reference import pieces
from freqdg.transforms import AmplitudeMix, FrequencyNoise
from tests import oracles
from tests.ops import test_augment as augment
from tests.ops.samples import SAMPLES, each_op


@pytest.fixture(autouse=True)
def reference():
    with freqdg.backend("reference"):
        yield


@pytest.fixture(params=["cpu", "gpu"])
def branches(request, monkeypatch):
    """The branches for either device, both on CPU tensors."""
    if request.param == "gpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@pytest.fixture
def small_pieces(branches, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_ELEMENTS", 100)
    monkeypatch.setattr(pieces, "GPU_ELEMENTS", 100)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pieces_join_into_the_right_values_and_gradients(small_pieces, sample, dtype):
    inputs = sample.make(23)
    inputs[: sample.batched] = [x if x.is_complex() else x.to(dtype) for x in inputs[: sample.batched]]
    sample.check(inputs)


@pytest.mark.parametrize("op", augment.OPS)
def test_pieces_join_into_the_right_images(small_pieces, op):
    given = augment.arguments(op, (5, 1, 6, 8))
    assert oracles.error(augment.run(op, given), augment.exact(op, given)) <= 1e-5


def test_a_classifiers_sums_continue_across_tiles_of_samples_and_of_channels(small_pieces):
    SAMPLES["classify"].check([torch.randn(7, 150, 5), torch.randn(7, 6, 5), torch.randn(3, 900), torch.randn(3)])


def test_each_plane_is_scaled_for_itself(small_pieces):
    scales = torch.tensor([1e-35, 1, 1e35, 1, 1, 1, 1, 1])
    x, mask = torch.randn(9, 6, 4, 8) * scales, torch.randn(6, 3, 8, 2) / scales[:, None]
    x[4] *= 1e-3
    oracles.assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], dim=(1, 2))


def test_the_classifier_holds_a_small_part_of_the_feature_at_a_time():
    a, b = (torch.rand(64, 1024, 4, requires_grad=True) for _ in range(2))
    weight, feature_mib = torch.randn(2, 1024 * 1024, requires_grad=True), 256
    peak = tensor_peak_mib(lambda: bilinear_classify(a, b, weight).sum().backward(), torch.device("cpu"))
    assert peak < feature_mib / 4


def test_pooling_holds_little_beside_its_result():
    a, b = (torch.rand(128, 512, 4, requires_grad=True) for _ in range(2))
    grad, feature_mib = torch.randn(128, 512 * 512), 128
    assert tensor_peak_mib(lambda: bilinear_pool(a, b).backward(grad), torch.device("cpu")) < 1.25 * feature_mib


@pytest.mark.parametrize(
    ("module", "function", "shapes", "option"),
    [
        ("spectral_filter", "forward", [(2, 1, 4, 6, 3), (1, 4, 4, 3, 2)], ()),
        ("bilinear", "forward", [(2, 3, 4), (2, 5, 4), (7, 15)], (1e-6, False)),
        ("bilinear", "forward", [(2, 3, 4), (2, 5, 4), (7, 15)], (1e-6, True)),
        ("volume_filter", "forward", [(2, 1, 3, 4, 6, 3), (1, 3, 4, 4, 3, 2)], ()),
        ("augment", "frequency_noise", [(2, 3, 4, 6), (2, 4, 4), (2, 4, 4)], (1,)),
    ],
)
def test_off_the_cpu_no_value_is_read_so_a_graph_can_capture_it(module, function, shapes, option):
    module, inputs = dispatch.implementation("reference", module), [torch.empty(s, device="meta") for s in shapes]
    result = getattr(module, function)(*inputs, *option)
    out, kept = (result[0], result) if isinstance(result, tuple) else (result, ())
    assert out.is_meta
    if function == "forward":
        grads = module.backward(out, *inputs, *kept, *option, [True] * len(inputs))
        assert [grad.shape for grad in grads] == shapes


def test_eigh_never_gets_more_matrices_than_cusolver_takes(branches, monkeypatch):
    batches, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: batches.append(len(gram)) or eigh(gram))
    x = oracles.with_gap(7, 3, 2, 1).repeat(5000, 1, 1)
    assert oracles.error(low_rank_project(x, 1), oracles.low_rank_project(x, 1)) < 1e-5
    assert sum(batches) == 35_000 and max(batches) <= 16_000


@pytest.mark.parametrize("size", [(6, 8), (5, 7), (4, 2), (1, 1)], ids=str)
def test_only_hermitian_spectra_reach_a_real_inverse_transform(size, monkeypatch):
    layer, images, inverted = SpectralFilter((4, 6), 3, channels_first=True), torch.rand(2, 3, *size), []
    torch.nn.init.normal_(layer.weight)

    def strict(spectrum, s, dim=(-2, -1), norm=None, irfftn=torch.fft.irfftn):
        inverted.append(signal := irfftn(spectrum, s, dim, norm=norm))
        assert oracles.error(torch.fft.rfftn(signal, dim=dim, norm=norm), spectrum) < 1e-5
        return signal

    for name in ("irfft2", "irfftn"):
        monkeypatch.setattr(torch.fft, name, strict)
    AmplitudeMix()(images), FrequencyNoise(1, p=1)(images), layer(images.requires_grad_()).square().sum().backward()
    assert len(inverted) == 5  # the layer's are its resampled mask's, its output's and its input's gradient's
    for other in (SpectralFilter(7), SpectralFilter((2, 3, 4))):
        torch.nn.init.normal_(other.weight)
        other(images).square().sum().backward()
    assert len(inverted) >= 9
