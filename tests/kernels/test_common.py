import re
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from freqdg.kernels import common  # noqa: E402
from freqdg.kernels.common import divide  # noqa: E402


@triton.jit
def divide_all(indices, quotients, remainders, N: tl.constexpr):
    at = tl.arange(0, 1024)
    quotient, remainder = divide(tl.load(indices + at), N)
    tl.store(quotients + at, quotient)
    tl.store(remainders + at, remainder)


@pytest.mark.parametrize("n", [1, 2, 3, 7, 40, 385, 1024, 1025, 2**30 - 1, 2**30 + 1])
def test_division_is_exact_on_both_sides_of_a_multiple_up_to_the_largest_index(n):
    multiples = torch.cat([torch.randint(2**31, (500,)), torch.arange(11), torch.tensor([2**31 - 1])]) // n * n
    indices = torch.cat([multiples, (multiples - 1) % 2**31]).int().to("cuda" if torch.cuda.is_available() else "cpu")
    quotients, remainders = torch.empty_like(indices), torch.empty_like(indices)
    divide_all[(1,)](indices, quotients, remainders, n)
    assert torch.equal(quotients, indices // n) and torch.equal(remainders, indices % n)


def test_the_kernels_import_nothing_from_the_rest_of_freqdg():
    files = list(Path(common.__file__).parent.glob("*.py"))
    assert len(files) > 5
    assert [
        path.name for path in files if re.search(r"^\s*(from (freqdg|\.\.)|import freqdg)", path.read_text(), re.M)
    ] == []
