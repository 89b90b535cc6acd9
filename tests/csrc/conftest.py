import os

import pytest
import torch

import freqdg
from freqdg.ops import dispatch
from freqdg.ops.native import engine


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, build_folder):
    """The native back end is the CUDA module: on a GPU, or built for the host. New tensors are filled with NaN."""
    if request.param == "cpu":
        from tests.csrc import host

        load, implementation = engine.load, dispatch.implementation
        monkeypatch.setattr(engine, "load", lambda name: host.module(build_folder) if name == "_cuda" else load(name))
        monkeypatch.setattr(
            dispatch, "implementation", lambda name, module, _=False: implementation(name, module, True)
        )
    torch.use_deterministic_algorithms(True, warn_only=True)
    with freqdg.backend("native"):
        yield request.param
    torch.use_deterministic_algorithms(False)
