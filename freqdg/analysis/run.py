"""Every figure that a run folder can give."""

from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure

from freqdg.analysis import figures, filters, samples
from freqdg.analysis.runs import targets_of
from freqdg.errors import UserError, blamed_on
from freqdg.training import run_folder as files
from freqdg.training.inference import load_model
from freqdg.training.methods import Method, known_method
from freqdg.training.methods.base import Task
from freqdg.training.metrics import read_rows

_MOST_SHOWN = 8  # images in a row, unless there are more domains


def _load_parts(method: Method, folder: Path) -> str:
    """The weights that its pictures need. Returns words for their step."""
    if not (found := [folder / name for name in (files.PARTS, files.STATE) if (folder / name).exists()]):
        if any(list(method.get_submodule(name).parameters()) for name in method.drawn):
            raise UserError(f"the other figures need {files.PARTS}, which {folder} has lost")
        return ""
    tensors, record = files.read_tensors(found[0], ("method.",))
    method.load_state_dict({name.removeprefix("method."): x for name, x in tensors.items()}, strict=False)
    return f", after step {record['step']}"


def run_figures(folder: Path, data: str | None, count: int, device: torch.device) -> Iterator[tuple[str, Figure]]:
    """(name, figure), those that need no images first. `data` takes the place of the run's own."""
    if (description := files.read_record(folder / files.CONFIG)) is None:
        raise UserError(f"{folder} has no {files.CONFIG}: it is not a run folder")
    classes, result = tuple(description["data"]["classes"]), files.read_record(folder / files.RESULT)
    model = load_model(folder, device)
    if rows := read_rows(folder):
        yield "learning-curves", figures.learning_curves(rows, result["selected_step"] if result else None)
    if result and result["targets"]:
        yield "confusion", figures.confusion_matrix(result, classes)
    layers = filters.find_layers(model)
    if masks := {name: layer.mask for name, layer in layers.items() if layer.mask is not None}:
        yield "masks", filters.draw_masks(masks)

    kind = known_method(description["config"]["method"])
    with blamed_on(f"{folder / files.CONFIG} does not fit its method"):
        config = kind.Settings.from_plain(description["config"])
    try:
        catalog = config.open_data(data)
    except UserError as error:
        raise UserError(f"the other figures need images, which --data can name: {error}") from error
    drawn = samples.sample_domains(catalog, count, config.image_size, device)
    targets = targets_of(description)
    drawn = {f"{name} (target)" if name in targets else name: images for name, images in drawn.items()}
    if layers:
        inputs = {name: model.preprocess.normalise(images) for name, images in drawn.items()}
        yield "spectra", filters.draw_spectra(filters.measure_spectra(model, inputs))

    shown = {name: images[: max(_MOST_SHOWN // len(drawn), 1)] for name, images in drawn.items()}
    columns, images = [name for name in shown for _ in shown[name]], torch.cat(list(shown.values()))
    torch.manual_seed(config.seed)
    method = kind(model, config, Task(classes, tuple(description["data"]["sources"]), description["steps"]))
    when = _load_parts(method.to(device).eval(), folder) if kind.drawn else ""
    with torch.no_grad():
        pictures = list(method.pictures(images))
    for name, title, grid in pictures:
        yield name, figures.image_grid(title + when, columns, grid)
