"""One optimisation step, and the state that the next one depends on."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from freqdg.models.factory import is_convolutional
from freqdg.nn import AdaptiveFourierFilter, LowRankEnhancement, SpectralFilter
from freqdg.training.config import Config
from freqdg.training.hardware import World, autocast
from freqdg.training.methods import Erm, Losses


def _parameter_groups(method: Erm, config: Config) -> list[dict[str, Any]]:
    group_of: dict[Tensor | None, str] = {}
    named = {"auxiliary": "auxiliary", "decoders": "decoder", "model.disentanglers": "disentangler"}
    for name, module in method.named_modules():
        if isinstance(module, (AdaptiveFourierFilter, SpectralFilter)):
            group_of[module.weight] = "filter"
        elif isinstance(module, LowRankEnhancement) or name in named:
            group_of |= dict.fromkeys(module.parameters(), named.get(name, "enhancement"))
    heads = method.model.get_classifier()  # a distilled ViT has two
    group_of |= dict.fromkeys(nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters(), "classifier")
    members = defaultdict(list)
    for parameter in method.parameters():
        if parameter.requires_grad:
            members[group_of.get(parameter, "backbone")].append(parameter)
    rates: dict[Any, float] = config.rates
    return [
        # Decay would pull a filter towards blocking everything, not towards the identity.
        {
            "params": group,
            "base_rate": rates.get(name, config.learning_rate),
            "weight_decay": config.weight_decay * (name != "filter"),
        }
        for name, group in members.items()
    ]


class Stepper:
    """`config.precision` is resolved. `steps` is the length of the run."""

    def __init__(self, method: Erm, config: Config, steps: int, world: World) -> None:
        self.method, self.config, self.steps, self.world = method.to(world.device), config, steps, world
        if is_convolutional(config.backbone):
            method.to(memory_format=torch.channels_last)
        if (world.device.type, config.precision) == ("cpu", "bfloat16"):
            for module in method.modules():  # there, two plain products are several times faster than fused attention
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        self.optimiser = torch.optim.SGD(
            _parameter_groups(method, config), momentum=config.momentum, nesterov=config.nesterov, fused=True
        )
        # From zero rather than from the first gradient: the same update, and a state that is always complete.
        for group in self.optimiser.param_groups:
            for parameter in group["params"]:
                self.optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=config.precision == "float16")
        self.forward: Any = world.replicate(method)
        if config.compile:
            self.forward = torch.compile(self.forward, mode="reduce-overhead" if world.device.type == "cuda" else None)

    def rate_factor(self, step: int) -> float:
        return 0.1 ** sum(step >= round(drop * self.steps) for drop in self.config.drops)

    @torch.no_grad()
    def rehearse(self, images: Tensor, labels: Tensor) -> None:
        """An eager forward that changes nothing. Bad settings fail here, and `auto` chooses before any tracing."""
        views = self.method.eval().views(images, 0)
        with autocast(self.world.device, self.config.precision):
            self.method(labels, *views)
        self.method.train()

    def step(self, step: int, images: Tensor, labels: Tensor) -> Losses:
        """Randomness depends on the seed, the step and the rank alone, so a resumed run repeats it."""
        torch.manual_seed(
            int(np.random.SeedSequence([self.config.seed, 2, step, self.world.rank]).generate_state(1)[0])
        )
        for group in self.optimiser.param_groups:
            group["lr"] = group["base_rate"] * self.rate_factor(step)
        self.optimiser.zero_grad()
        views = self.method.views(images, step / self.steps)
        with autocast(self.world.device, self.config.precision):
            losses = self.forward(labels, *views)
        report = dict(zip(losses, torch.stack([loss.detach().float() for loss in losses.values()]), strict=True))
        self.scaler.scale(losses["loss"]).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.method.after_step(step)
        return report

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        momenta = {
            f"momentum.{name}": self.optimiser.state[parameter]["momentum_buffer"]
            for name, parameter in self.method.named_parameters()
            if parameter.requires_grad
        }
        return self.method.state_dict(prefix="method.") | momenta

    def restore(self, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])
        self.scaler.load_state_dict(scaler)
