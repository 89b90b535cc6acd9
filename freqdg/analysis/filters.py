"""What FAMLP's filters have learned, and what they do to each domain's features."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from freqdg.analysis.page import new_figure, side_by_side, spread
from freqdg.models.gfnet import Block
from freqdg.nn import AdaptiveFourierFilter

_BATCH, _COLUMNS = 16, 6

Spectra = dict[str, dict[str, dict[str, np.ndarray]]]  # layer -> part -> domain -> amplitude in each ring


@dataclass(frozen=True)
class Layer:
    """Both parts map `[batch, tokens, channels]` to the same. Either may be switched off."""

    entry: nn.Module
    tokens: Callable[..., Tensor]  # from the entry's arguments to the layer's input
    mask: Tensor | None
    lff: Callable[[Tensor], Tensor]
    lre: nn.Module | None


def _on_grid(block: Block, tokens: Tensor) -> Tensor:
    return block.filter(tokens.unflatten(1, (block.side, block.side))).flatten(1, 2)


def find_layers(model: nn.Module) -> dict[str, Layer]:
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, AdaptiveFourierFilter):
            parts = module.weight, module.filter, module.enhancement
            layers[name.rpartition(".")[0]] = Layer(module, lambda x, prefix=0: x[:, prefix:], *parts)
        elif isinstance(module, Block):
            layers[name] = Layer(
                module, module.norm1, module.filter.weight, partial(_on_grid, module), module.enhancement
            )
    return layers


def ring_amplitudes(tokens: Tensor) -> Tensor:
    """`[batch, side², channels]` to `[batch, rings]`. Ring r holds the grid's frequencies of about r cycles."""
    side = math.isqrt(tokens.shape[1])
    amplitude = torch.fft.fft2(tokens.float().unflatten(1, (side, side)), dim=(1, 2), norm="ortho").abs().mean(3)
    cycles = torch.fft.fftfreq(side, 1 / side, device=tokens.device)
    ring = torch.hypot(cycles[:, None], cycles).round().long().flatten()
    return torch.stack([amplitude.flatten(1)[:, ring == r].mean(1) for r in range(int(ring.max()) + 1)], 1)


@torch.no_grad()
def measure_spectra(model: nn.Module, images: Mapping[str, Tensor]) -> Spectra:
    """`images` are each domain's, normalised. The parts are "before", "after", and "LFF" and "LRE" if they exist."""
    spectra: Spectra = defaultdict(lambda: defaultdict(dict))

    def record(name: str, layer: Layer, domain: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = layer.tokens(*arguments)
        parts = {"before": x, "after": layer.lff(x)}
        if layer.mask is not None:
            parts["LFF"] = parts["after"]
        if layer.lre is not None:
            parts["LRE"] = layer.lre(x)
            parts["after"] = parts["after"] + parts["LRE"]
        for part, value in parts.items():
            share = ring_amplitudes(value).sum(0).cpu().numpy() / len(images[domain])
            spectra[name][part][domain] = spectra[name][part].get(domain, 0) + share

    for domain, batch in images.items():
        with ExitStack() as hooks:
            for name, layer in find_layers(model).items():
                hooks.enter_context(layer.entry.register_forward_pre_hook(partial(record, name, layer, domain)))
            for chunk in batch.split(_BATCH):
                model(chunk)
    return spectra


def domain_distance(spectra: Spectra, part: str) -> float:
    """The root mean square over the rings of two domains' difference in dB, averaged over the pairs and the layers."""
    levels = [[20 * np.log10(rings.clip(1e-12)) for rings in parts[part].values()] for parts in spectra.values()]
    return float(np.mean([np.sqrt(np.mean((a - b) ** 2)) for layer in levels for a, b in combinations(layer, 2)]))


def _panels(names: list[str], rows: list[str], title: str, size: tuple[float, float]) -> tuple[Figure, dict[str, Any]]:
    """A column of `rows` for each layer, in as many bands as it takes. Print has one band, of some of the layers."""
    names = [names[i] for i in spread(len(names), side_by_side(len(names), 1.6))]
    columns = min(len(names), _COLUMNS)
    lines = math.ceil(len(names) / columns) * len(rows)
    figure = new_figure(size[0] * columns + 0.5, size[1] * lines, 0.9, title)
    grid, panels = figure.add_gridspec(lines, columns), {}
    for index, name in enumerate(names):
        band, column = divmod(index, columns)
        panels[name] = [figure.add_subplot(grid[band * len(rows) + row, column]) for row in range(len(rows))]
        panels[name][0].set_title(name, fontsize="medium")
        for axes, label in zip(panels[name], rows, strict=True):
            axes.tick_params(labelsize="small")
            axes.set_ylabel(label if column == 0 else "", fontsize="small")
    return figure, panels


def draw_spectra(spectra: Spectra) -> Figure:
    labels = {"LFF": "LFF: change, %", "LRE": "LRE: size, %"}
    parts = [part for part in labels if part in next(iter(spectra.values()))]
    rows = ["amplitude, dB", *map(labels.__getitem__, parts)]
    title = "Amplitude against cycles across the image, before (dotted) and after each filter; % is of the input"
    figure, panels = _panels(list(spectra), rows, title, (2.2, 1.55))
    for name, (top, *below) in panels.items():
        for index, (domain, before) in enumerate(spectra[name]["before"].items()):
            with np.errstate(divide="ignore", invalid="ignore"):  # a dead ring is left undrawn
                top.plot(20 * np.log10(before), ":", color=f"C{index}")
                top.plot(20 * np.log10(spectra[name]["after"][domain]), color=f"C{index}", label=domain, linewidth=1)
                for axes, part in zip(below, parts, strict=True):
                    axes.plot(100 * (spectra[name][part][domain] / before - (part == "LFF")), color=f"C{index}")
    figure.legend(
        handles=figure.axes[0].lines[1::2], loc="outside lower center", ncols=side_by_side(6, 1.2), frameon=False
    )
    if len(next(iter(spectra.values()))["before"]) > 1:
        first, then = (domain_distance(spectra, part) for part in ("before", "after"))
        figure.set_label(f"The domains' spectra lie {first:.3f} dB apart before the filters, and {then:.3f} dB after")
    return figure


def draw_masks(masks: Mapping[str, Tensor]) -> Figure:
    """Each is `[tokens, channels // 2 + 1, 2]`, or a grid's with an axis of channels, which is averaged."""
    on_grid = next(iter(masks.values())).ndim == 4
    rows, columns = ("height", "width") if on_grid else ("token", "channel")
    title = f"The learned masks. Rows are {rows} frequencies, 0 in the middle; columns are {columns} frequencies"
    figure, panels = _panels(list(masks), ["gain − 1", "phase, radians"], title, (2.3, 1.4))
    for name, pair in panels.items():
        mask = torch.view_as_complex(masks[name].detach().float().cpu())
        for axes, values in zip(pair, (mask.abs() - 1, mask.angle()), strict=True):
            shown = torch.fft.fftshift(values.mean(2) if on_grid else values, 0).numpy()
            limit = max(float(np.quantile(np.abs(shown), 0.999)), 1e-9)
            image = axes.imshow(shown, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            figure.colorbar(image, ticks=[-limit, 0, limit], format="%.1g").ax.tick_params(labelsize="x-small")
    return figure
