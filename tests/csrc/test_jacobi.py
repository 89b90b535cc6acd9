"""The CUDA solver's source, on host threads."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests import oracles
from tests.oracles import error, with_gap, with_spectrum

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jacobi")

    def program(sanitizer):
        if not (path := folder / sanitizer).exists():
            flags = ["-std=c++17", "-O2", "-pthread", f"-fsanitize={sanitizer}", f"-I{HERE.parents[1] / 'csrc/cuda'}"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "host_jacobi.cpp", "-o", path], check=True)
        return path

    return program


def launch(program, x, threads, ordered=True):
    real = (torch.view_as_real(x).flatten(2) if x.is_complex() else x).double()
    arguments = [x.shape[2], 1 + x.is_complex(), threads, int(ordered)]
    # ThreadSanitizer needs a predictable address space on recent kernels.
    command = ["setarch", "-R"] * (program.name == "thread" and os.uname().sysname == "Linux") + [
        program,
        *map(str, arguments),
    ]
    return subprocess.run(command, input=(real.mT @ real).numpy().tobytes(), capture_output=True, timeout=600)


def solve(program, x, threads=1024):
    result = launch(program, x, threads)
    assert result.returncode == 0, result.stderr.decode()
    batch, _, n = x.shape
    out = torch.frombuffer(bytearray(result.stdout), dtype=torch.float64).view(batch, -1)
    vectors = out[:, :-n].reshape(batch, n, n, -1).clone()
    return torch.view_as_complex(vectors) if x.is_complex() else vectors[..., 0], out[:, -n:]


def assert_solves(program, x, rank, threads=1024):
    vectors, values = solve(program, x, threads)
    x = oracles.wide(x)
    assert error(vectors.mH @ vectors, torch.eye(x.shape[2]).expand_as(vectors)) < 1e-5
    torch.testing.assert_close(values, torch.linalg.svdvals(x), rtol=1e-5, atol=1e-6 * values.max().item())
    assert error(x @ vectors[..., :rank] @ vectors[..., :rank].mH, oracles.low_rank_project(x, rank)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [2, 7, 18])
def test_it_is_right_and_free_of_races(build, dtype, n):
    assert_solves(build("thread"), with_gap(1, 30, n, 1, dtype), 1)


def test_the_race_check_can_fail(build):
    assert b"data race" in launch(build("thread"), with_gap(1, 9, 6, 1), 1024, ordered=False).stderr


@pytest.mark.parametrize(
    ("n", "dtype"), [(32, torch.complex64), (64, torch.complex64), (33, torch.float32), (66, torch.complex64)]
)
def test_each_variant_resolves_a_one_percent_gap_above_a_cluster_within_bounds(build, n, dtype):
    assert_solves(build("address"), with_spectrum(1, 196, [1] + [0.99] * (n - 1), dtype), 1, threads=32)


def test_a_dominant_direction_and_a_null_space(build):
    assert_solves(build("address"), with_spectrum(1, 40, [1000, 1, 0.99, 0.5, 0, 0, 0], torch.complex64), 2)


def test_zero_gets_a_basis_and_nan_stays_in_its_matrix(build):
    vectors, values = solve(build("address"), torch.stack([torch.full((5, 4), torch.nan), torch.zeros(5, 4)]))
    assert vectors[0].isnan().all() and values[0].isnan().all()
    assert error(vectors[1].T @ vectors[1], torch.eye(4)) < 1e-6 and not values[1].any()
