"""A run's model as a file that needs no freqdg: ONNX, or a `torch.export` program."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freqdg.errors import UserError, blamed_on
from freqdg.ops import dispatch
from freqdg.ops.verify import relative_error
from freqdg.training.inference import load_model
from freqdg.training.run_folder import write_atomically

TOLERANCE = 1e-3  # of the logits, relative to their size
_FREE_BATCH = {"images": {0: torch.export.Dim("batch")}}

Runner = Callable[[Tensor], Tensor]


class _Normalising(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.model.preprocess.normalise(images))


def _images(count: int, size: int) -> Tensor:
    """With detail at every scale, as photographs have."""
    generator = torch.Generator().manual_seed(count)
    scales = [
        F.interpolate(torch.rand(count, 3, n, n, generator=generator), size, mode="bilinear") for n in (2, 8, size)
    ]
    return torch.stack(scales).mean(0)


def _as_onnx(model: nn.Module, example: Tensor, about: dict[str, str]) -> tuple[bytes, Runner]:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"writing and checking ONNX needs: pip install {' '.join(missing)}")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["images"], "output_names": ["logits"]}
    program: Any = torch.onnx.export(model, (example,), dynamic_shapes=_FREE_BATCH, verbose=False, **names)  # type: ignore[arg-type]
    program.model.metadata_props.update(about)
    content = program.model_proto.SerializeToString()
    session = import_module("onnxruntime").InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _as_pt2(model: nn.Module, example: Tensor, about: dict[str, str]) -> tuple[bytes, Runner]:
    program = torch.export.export(model, (example,), dynamic_shapes=_FREE_BATCH)
    torch.export.save(program, file := io.BytesIO(), extra_files=about)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def export_run(run: Path, kind: str, out: Path) -> float:
    """Writes `out` only if it gives the model's logits, at batch sizes that it was not traced at. Returns its error."""
    if not out.parent.is_dir():
        raise UserError(f"there is no folder {out.parent} to write {out.name} in")
    loaded = load_model(run)
    model, size = _Normalising(loaded).eval().requires_grad_(False), loaded.preprocess.size
    preprocess = {"size": size, "resize": "bilinear, antialiased, the whole image", "channels": "RGB", "range": [0, 1]}
    about = {"classes": json.dumps(loaded.classes), "preprocess": json.dumps(preprocess)}
    with dispatch.backend("auto"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters' own; the check below is what counts
        with blamed_on(f"could not export {run} as {kind}"):
            content, runner = {"onnx": _as_onnx, "pt2": _as_pt2}[kind](model, _images(2, size), about)
            error = max(
                relative_error(runner(images), model(images)) for images in (_images(1, size), _images(5, size))
            )
    if not error <= TOLERANCE:
        raise UserError(
            f"the exported logits differ from the model's by {error:.1e}, over {TOLERANCE:.0e}; nothing was written"
        )
    write_atomically(out, content)
    return error
