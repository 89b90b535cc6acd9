"""The CUDA module's source under ThreadSanitizer and AddressSanitizer."""

import os
import subprocess

import pytest

from bench import compiled_cuda
from tests.csrc import host


def run(folder, sanitizer, **variables):
    program = host.build(folder / sanitizer, host.HERE / "sanitized.cpp", f"-fsanitize={sanitizer}")
    # ThreadSanitizer needs a predictable address space on recent kernels.
    command = ["setarch", "-R"] * (sanitizer == "thread" and os.uname().sysname == "Linux") + [program]
    variables |= {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_every_launch_is_clean_and_the_race_check_can_fail(build_folder, sanitizer):
    """One test, or a second worker would wait for the first one's build."""
    result = run(build_folder, sanitizer)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == set(compiled_cuda.ROLES)
    if sanitizer == "thread":
        assert "data race" in run(build_folder, sanitizer, FREQDG_UNORDERED="1").stderr
