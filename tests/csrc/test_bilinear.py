"""The CUDA module's bilinear ops, against float64."""

import pytest
import torch

from freqdg.ops import BackendError, bilinear_classify
from tests.ops.test_bilinear import check, features
from tests.oracles import DTYPES, error


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [0, 7])
def test_the_usual_positions(device, dtype, classes):
    check(device, *features(2, 40, 24, (7, 7), dtype), classes)


@pytest.mark.parametrize(
    ("dtype", "classes", "positions"),
    [(torch.float32, 8, 70), (torch.bfloat16, 1, 131), (torch.float32, 0, 3)],
    ids=str,
)
def test_signed_sums_that_cancel_on_sizes_that_fill_no_tile(device, dtype, classes, positions):
    a, b = (x.double() for x in features(1, 5, 7, (positions,), signed=True))
    b[:, 0] -= a[:, 0] * ((a[:, 0] * b[:, 0]).sum(1) / a[:, 0].square().sum(1))[:, None]
    check(device, a.to(dtype), b.to(dtype), classes)


@pytest.mark.parametrize(("dtype", "classes"), [(torch.float32, 0), (torch.bfloat16, 2)], ids=str)
def test_several_slabs_of_channels_last_features(device, monkeypatch, dtype, classes):
    monkeypatch.setattr("freqdg.ops.cuda.bilinear.SLAB_ELEMENTS", 1)
    a, b = features(2, 130, 67, (2, 2), dtype)
    check(device, a.contiguous(memory_format=torch.channels_last), b, classes, sign_root=True, eps=0.05)


def test_pieces_of_several_samples_keep_a_nan_to_its_own(device):
    a, b = (x.to(device, torch.bfloat16) for x in features(133, 2, 3, (2,)))
    weight = torch.randn(2, 6, device=device)
    clean = bilinear_classify(a[-2:], b[-2:], weight)
    a[-3, 0, 0] = torch.nan
    out = bilinear_classify(a, b, weight)
    assert out[-3].isnan().all() and out[:-3].isfinite().all() and error(out[-2:], clean) == 0


def test_it_declines_more_classes_than_fit_its_registers(device):
    with pytest.raises(BackendError, match="more than 8 classes"):
        bilinear_classify(*(torch.ones(shape, device=device) for shape in ((1, 2), (1, 2), (9, 4))))
