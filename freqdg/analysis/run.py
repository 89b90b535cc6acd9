"""Every figure that a run folder can give."""

from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure

from freqdg.analysis import figures, filters, samples
from freqdg.errors import UserError, blamed_on
from freqdg.models import build_model
from freqdg.training import run_folder as files
from freqdg.training.config import Config
from freqdg.training.inference import load_model
from freqdg.training.methods import Disentangle, build_method
from freqdg.training.metrics import read_rows

_MOST_SHOWN = 8  # images in a row, unless there are more domains


def run_figures(folder: Path, data: str | None, count: int, device: torch.device) -> Iterator[tuple[str, Figure]]:
    """(name, figure), those that need no images first. `data` takes the place of the run's own."""
    if (description := files.read_record(folder / files.CONFIG)) is None:
        raise UserError(f"{folder} has no {files.CONFIG}: it is not a run folder")
    with blamed_on(f"{folder / files.CONFIG} is damaged"):
        config, classes = Config(**description["config"]), description["data"]["classes"]
    model, result = load_model(folder, device), files.read_record(folder / files.RESULT)
    if rows := read_rows(folder):
        yield "learning-curves", figures.learning_curves(rows, result["selected_step"] if result else None)
    if result:
        yield "confusion", figures.confusion_matrix(result, classes)
    layers = filters.find_layers(model)
    if masks := {name: layer.mask for name, layer in layers.items() if layer.mask is not None}:
        yield "masks", filters.draw_masks(masks)

    try:
        catalog = config.open_data(data)
    except UserError as error:
        raise UserError(f"the other figures need images, which --data can name: {error}") from error
    drawn = samples.sample_domains(catalog, count, config.image_size, device)
    drawn = {f"{name} (target)" if name == config.target else name: images for name, images in drawn.items()}
    if layers:
        inputs = {name: model.preprocess.normalise(images) for name, images in drawn.items()}
        yield "spectra", filters.draw_spectra(filters.measure_spectra(model, inputs))

    shown = {name: images[: max(_MOST_SHOWN // len(drawn), 1)] for name, images in drawn.items()}
    columns, images = [name for name in shown for _ in shown[name]], torch.cat(list(shown.values()))
    torch.manual_seed(config.seed)
    method = build_method(build_model(config.model_spec(len(classes)), pretrained=False), config, len(classes))
    yield "augmentations", figures.image_grid("Augmentations", columns, samples.augmented(method.to(device), images))
    # The decoders are not part of the selected model, so this figure is of the last checkpoint.
    if isinstance(method, Disentangle) and method.decoders and (folder / files.STATE).exists():
        tensors, record = files.read_tensors(folder / files.STATE, ("method.",))
        method.load_state_dict({name.removeprefix("method."): value for name, value in tensors.items()})
        title = f"The two bands, and what the decoders draw after step {record['step']}"
        yield "reconstructions", figures.image_grid(title, columns, samples.reconstructed(method.eval(), images))
