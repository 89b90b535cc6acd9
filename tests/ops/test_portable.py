"""Exported ops: no trace of freqdg, and any batch size."""

import pytest
import torch

from freqdg import ops
from tests import oracles
from tests.ops.samples import SAMPLES, Sample
from tests.oracles import error

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

ALL = [
    *SAMPLES.values(),
    Sample(
        "spectral_filter", lambda n: [torch.randn(n, 7, 8), torch.randn(3, 8)], 1, {"dim": 1, "gain": True, "modes": 3}
    ),
    Sample("bilinear_pool", SAMPLES["pool"].make, 2, {"sign_root": True, "eps": 0.1}),
]


class Everything(torch.nn.Module):
    def forward(self, inputs):
        pairs = zip(ALL, inputs, strict=True)
        return [
            as_real(s(torch.view_as_complex(x[0])) if s is SAMPLES["low_rank_complex"] else s(*x)) for s, x in pairs
        ]


def as_real(x):
    return torch.view_as_real(x) if x.is_complex() else x


def in_onnx(module, inputs, shapes):
    model = torch.onnx.export(
        module.eval(), (inputs,), dynamic_shapes=(shapes,), verbose=False, optimize=False
    ).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [given.name for given in session.get_inputs()]

    def run(inputs):
        flat = torch.utils._pytree.tree_leaves(inputs)
        return list(map(torch.from_numpy, session.run(None, {n: x.numpy() for n, x in zip(names, flat, strict=True)})))

    return run


def in_pt2(module, inputs, shapes):
    program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,))
    assert all(getattr(node.target, "namespace", "") != "freqdg" for node in program.graph.nodes)
    return program.module()


@pytest.mark.parametrize("export", [in_onnx, in_pt2])
def test_every_op_at_other_batch_sizes(export):
    batch = torch.export.Dim("batch")
    inputs = [list(map(as_real, sample.make(11))) for sample in ALL]
    shapes = [[{0: batch} if i < s.batched else None for i in range(len(x))] for s, x in zip(ALL, inputs, strict=True)]
    run = export(Everything(), inputs, shapes)
    for size in (1, 4):
        calls = [sample.make(size) for sample in ALL]
        for sample, call, out in zip(ALL, calls, run([list(map(as_real, call)) for call in calls]), strict=True):
            assert error(out, as_real(sample.oracle(*map(oracles.wide, call)))) < 1e-5, sample.name


@pytest.mark.parametrize("rank", [1, 8, 31])
def test_the_projection_in_onnx_holds_its_accuracy_on_hard_spectra(rank):
    class Project(torch.nn.Module):
        def forward(self, x):
            return ops.low_rank_project(x, rank)

    spectra = [torch.logspace(0, -decades, 32, dtype=torch.float64) for decades in (0, 0.01, 1, 3, 5, 8, 20)]
    spectra += [torch.tensor([top] + [1.0] * 31) for top in (1e2, 1e3, 1e4, 1e5)]
    for values in spectra:
        values[rank:] *= 0.99 * values[rank - 1] / values[rank]  # the least gap that the bound is for
    spectra += [torch.arange(32) < count for count in (1, rank)]
    x = torch.cat([oracles.with_spectrum(2, 50, values.tolist()) for values in spectra])
    x = torch.cat([x, 1e30 * x[4:5], 1e-30 * x[4:5], 0 * x[:1], torch.nan * x[:1]])
    (out,) = in_onnx(Project(), x, None)(x)
    assert max(map(error, out[:-2], oracles.low_rank_project(x[:-2].double(), rank))) < 1e-4
    assert not out[-2].any() and out[-1].isnan().all()
