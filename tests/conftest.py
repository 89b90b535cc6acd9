import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.interpreter import shed_overhead

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    shed_overhead()
for variable in ("FREQDG_BACKEND", "FREQDG_CPU_ISA"):
    os.environ.pop(variable, None)

import freqdg  # noqa: E402
from freqdg.ops import choice, dispatch, probe  # noqa: E402
from freqdg.ops.native import engine  # noqa: E402

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(share := max(os.cpu_count() // int(workers), 1))
    os.environ["OMP_NUM_THREADS"] = str(share)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    isa: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def is_cuda_module(self):
        return self.backend == "native" and self.device == "cuda"


TARGETS = {
    "reference": Target("reference", "cpu"),
    **{isa: Target("native", "cpu", isa) for isa in engine.ISAS},
    "triton": Target("triton", "cuda" if GPU else "cpu"),
    **({f"{name}-cuda": Target(name, "cuda") for name in ("reference", "native")} if GPU else {}),
}


def pytest_generate_tests(metafunc):
    """`target` is each back end and instruction set."""
    if "target" in metafunc.fixturenames:
        cases = [
            pytest.param(t, id=name, marks=[pytest.mark.gpu] * (t.device == "cuda")) for name, t in TARGETS.items()
        ]
        metafunc.parametrize("target", cases, indirect=True)


def pytest_runtest_logreport(report):
    """A run that is cut off never prints its summary."""
    if report.failed and os.environ.get("FREQDG_TEST_LIVE") and not os.environ.get("PYTEST_XDIST_WORKER"):
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("large") and not os.environ.get("FREQDG_TEST_LARGE"):
        pytest.skip("set FREQDG_TEST_LARGE=1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans():
    """Tests replace back ends and limits, which a plan takes to be fixed."""
    choice.plans.clear()


@pytest.fixture(autouse=True, scope="session")
def own_verdicts(tmp_path_factory):
    os.environ["FREQDG_CACHE"] = str(tmp_path_factory.mktemp("verdicts"))


@pytest.fixture
def probed(monkeypatch, tmp_path):
    """`auto` treats the CPU as it does a GPU, with a clock that the test sets."""
    from tests.probing import Probed

    yield (state := Probed(monkeypatch, tmp_path / "verdicts"))
    state.restart()


@pytest.fixture
def kernels_win(monkeypatch):
    """On a GPU, `auto` takes a kernel that is right whatever its speed."""
    monkeypatch.setattr(probe.Probe, "fastest", lambda _, kernels: [*kernels, "reference"][0])
    with choice.remembered({}):
        yield


@pytest.fixture
def ran():
    """The (op, back end) of each call so far."""
    calls = []
    with dispatch.observe(lambda op, backend: calls.append((op, backend))):
        yield calls


@pytest.fixture
def layouts(monkeypatch):
    """Those that the CPU filter has taken so far."""
    taken, kernel = set(), dispatch.implementation("native", "spectral_filter")
    monkeypatch.setattr(kernel, "_call", lambda *arguments, call=kernel._call: taken.add(call(*arguments)))
    return taken


@pytest.fixture
def target(request, monkeypatch):
    """Selects one back end, with every uninitialised tensor filled with NaN."""
    chosen = request.param
    if chosen.isa:
        assert engine.unavailable() is None
        if chosen.isa not in [e.isa for e in engine.engines()]:
            pytest.skip(f"this processor has no {chosen.isa}")
        monkeypatch.setenv("FREQDG_CPU_ISA", chosen.isa)
        assert engine.current().isa == chosen.isa
    if chosen.backend == "triton":
        pytest.importorskip("triton")
    if chosen.interpreted and request.node.callspec.id.endswith("low_rank_enhance"):
        pytest.skip("the interpreter is slow, and the whole layer runs the same kernels")
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(3).isnan().all()
    with freqdg.backend(chosen.backend):
        yield chosen
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three domains of three easy classes. Tests must not change it."""
    from tests.datasets import write_tree

    write_tree(root := tmp_path_factory.mktemp("shapes"), count=10)
    return root
