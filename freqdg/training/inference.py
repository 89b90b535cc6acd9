"""Using a trained model. Its class names and preprocessing travel in the weights' file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from freqdg.data.images import decode, resized
from freqdg.data.store import ImageStore
from freqdg.errors import UserError, blamed_on
from freqdg.models import ModelSpec, build_model
from freqdg.models.factory import normalisation, speed_up_convolutions
from freqdg.training.config import PATHS, Config
from freqdg.training.methods import Method, known_method
from freqdg.training.run_folder import MODEL, read_tensors, write_tensors

EVALUATION_BATCH = 64


@dataclass(frozen=True)
class Preprocess:
    """From a path or a PIL image to the model's input, `[3, size, size]`."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def normalise(self, images: Tensor) -> Tensor:
        return (images - images.new_tensor(self.mean).view(3, 1, 1)) / images.new_tensor(self.deviation).view(3, 1, 1)

    def __call__(self, image: Image.Image | str | Path) -> Tensor:
        pixels = resized(image, self.size) if isinstance(image, Image.Image) else decode(Path(image), self.size)
        return self.normalise(torch.from_numpy(pixels) / 255)


def preprocess_for(spec: ModelSpec) -> Preprocess:
    return Preprocess(spec.image_size, *normalisation(spec.backbone))


def save_model(
    path: Path,
    model: nn.Module,
    spec: ModelSpec,
    classes: tuple[str, ...],
    config: Config | None = None,
    **selection: Any,
) -> None:
    record = {"spec": asdict(spec), "classes": classes, "preprocess": asdict(preprocess_for(spec)), **selection}
    if config and config._method.extend is not Method.extend:
        record["extension"] = {"method": config.method, "settings": config.model_dump(mode="json", exclude={*PATHS})}
    write_tensors(path, model.state_dict(), record)


def model_path(run: str | Path) -> Path:
    path = Path(run).expanduser()
    path = path if path.is_file() else path / MODEL
    if not path.is_file():
        raise UserError(f"{path.parent} has no {MODEL}: it is not a run folder, or the run has not been validated yet")
    return path


def stored_spec(path: Path, record: dict[str, Any]) -> ModelSpec:
    with blamed_on(f"{path} is damaged"):
        return ModelSpec(**record["spec"] | {"bands": tuple(record["spec"]["bands"])})


def _loaded(run_dir: str | Path, device: torch.device | str) -> tuple[Any, ModelSpec]:
    tensors, record = read_tensors(path := model_path(run_dir))
    extension = record.get("extension")
    cause = f"{path} does not fit the model that {extension['method']} makes" if extension else f"{path} is damaged"
    with torch.random.fork_rng(devices=[]), blamed_on(cause):
        model: Any = build_model(spec := stored_spec(path, record), pretrained=False)
        if extension:
            method = known_method(extension["method"])
            model = method.extend(model, method.Settings.from_plain(extension["settings"]))
        model.load_state_dict(tensors)
    stored = record["preprocess"]
    model.classes = list(record["classes"])
    model.preprocess = Preprocess(stored["size"], tuple(stored["mean"]), tuple(stored["deviation"]))
    return model.to(device).eval(), spec


def load_model(run_dir: str | Path, device: torch.device | str = "cpu") -> Any:
    """The selected model of a run folder (or its `model.safetensors`), in evaluation mode. It downloads nothing.

    `model.classes` names the logits, and `model.preprocess(image)` makes an input from a path or a PIL image.
    """
    return _loaded(run_dir, device)[0]


def load_for_scoring(run_dir: str | Path, device: torch.device) -> Any:
    """`load_model`, with the convolutions that training scored it with."""
    model, spec = _loaded(run_dir, device)
    speed_up_convolutions(model, spec.backbone)
    return model


@torch.no_grad()
def classify(model: nn.Module, preprocess: Preprocess, store: ImageStore, indices: np.ndarray) -> np.ndarray:
    """The predicted class of each image. `model` is in evaluation mode."""
    batches = (indices[start : start + EVALUATION_BATCH] for start in range(0, len(indices), EVALUATION_BATCH))
    predictions = [model(preprocess.normalise(batch.images)).argmax(1) for batch in store.batches(batches)]
    return torch.cat(predictions).cpu().numpy() if predictions else np.zeros(0, int)
