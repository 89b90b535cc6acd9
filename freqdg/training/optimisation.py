"""The optimiser, its groups of parameters and its schedule."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from freqdg.models.weights import named_heads
from freqdg.nn import AdaptiveFourierFilter, LowRankEnhancement, SpectralFilter
from freqdg.training.config import Config
from freqdg.training.methods import Method

BODY = ("backbone", "filter", "enhancement")  # the groups that wait while the head trains first


def groups_of(method: Method) -> dict[Tensor, str]:
    """The group of each parameter that trains. `method` holds those that are in no other and not the model's."""
    found: dict[Any, str] = dict.fromkeys(method.model.parameters(), "backbone")
    parts = {path: group for group, path in method.config.parts.items()}
    for name, module in method.named_modules():
        if isinstance(module, (AdaptiveFourierFilter, SpectralFilter)):
            found[module.weight] = "filter"
        elif isinstance(module, LowRankEnhancement) or name in parts:
            found |= dict.fromkeys(module.parameters(), parts.get(name, "enhancement"))
    found |= {p: "classifier" for head in named_heads(method.model).values() for p in head.parameters()}
    return {p: found.get(p, "method") for p in method.parameters() if p.requires_grad}


def _undecayed(method: Method, groups: dict[Tensor, str]) -> set[Tensor]:
    """Decay would pull a filter towards blocking everything. AdamW also spares what timm's recipes spare."""
    spared = {p for p, group in groups.items() if group == "filter"}
    if method.config.optimizer == "adamw":
        names: set[str] = getattr(method.model, "no_weight_decay", set)()
        spared |= {p for name, p in method.model.named_parameters() if name in names}
        spared |= {p for p in groups if p.ndim < 2}
    return spared


def build_optimiser(method: Method, groups: dict[Tensor, str]) -> torch.optim.Optimizer:
    config, spared, members = method.config, _undecayed(method, groups), defaultdict(list)
    for name, parameter in method.named_parameters():
        if parameter in groups:
            members[groups[parameter], parameter not in spared].append((name, parameter))
    options = [
        {
            "params": named,
            "lr": config.rates.get(group, config.learning_rate),
            "weight_decay": config.weight_decay * decays,
        }
        for (group, decays), named in members.items()
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(options, betas=(config.momentum, 0.999), fused=True)
    optimiser = torch.optim.SGD(options, momentum=config.momentum, nesterov=config.nesterov, fused=True)
    # The same update as from the first gradient. Fused SGD would leave them unset in a step that float16 skips.
    optimiser.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in groups})
    return optimiser


def rate_factor(config: Config, steps: int, step: int, start: int = 0) -> float:
    """What a rate is multiplied by at `step`, which counts from 0, for a group that trains from `start` on."""
    if step < start:
        return 0
    warm = round(config.warmup * steps)
    rise = min((step - start + 1) / warm, 1) if warm else 1
    if config.schedule == "cosine":
        return rise * (1 + math.cos(math.pi * max(step - warm, 0) / max(steps - warm, 1))) / 2
    return rise * 0.1 ** sum(step >= round(drop * steps) for drop in config.drops)


def _named(optimiser: torch.optim.Optimizer) -> list[tuple[str, Tensor]]:
    """In the order by which `state_dict` numbers them."""
    return [pair for g in optimiser.param_groups for pair in zip(g["param_names"], g["params"], strict=True)]


def optimiser_tensors(optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Its `state_dict`'s tensors, as `optimiser.KEY.PARAMETER`."""
    named, states = _named(optimiser), optimiser.state_dict()["state"]
    return {f"optimiser.{key}.{named[i][0]}": x for i, state in states.items() for key, x in state.items()}


def restore_optimiser(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    named, states = _named(optimiser), defaultdict[int, dict[str, Tensor]](dict)
    number = {name: index for index, (name, _) in enumerate(named)}
    for full in optimiser_tensors(optimiser) | tensors:  # what it has from the start must be there too
        if full.startswith("optimiser."):
            _, key, name = full.split(".", 2)
            parameter, x = named[number[name]][1], tensors[full]
            # The fused kernels take a state's strides to be its parameter's.
            states[number[name]][key] = torch.empty_like(parameter).copy_(x) if x.ndim else x
    optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(states)})
