"""One optimisation step, and the state that the next one depends on."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

from freqdg.data.store import Batch
from freqdg.errors import UserError
from freqdg.models.factory import speed_up_convolutions
from freqdg.training import optimisation
from freqdg.training.device import autocast
from freqdg.training.half_size import HalfSize, small_steps
from freqdg.training.methods import METHODS
from freqdg.training.methods.base import Losses, Method
from freqdg.training.world import World


def _average(means: Any, values: Any, count: Any) -> None:
    """torch's own cannot take batch norm's integer counters."""
    if means[0].is_floating_point():
        torch._foreach_lerp_(means, values, 1 / (int(count) + 1))
    else:
        torch._foreach_copy_(means, values)


def _backbone_norms(method: Method) -> list[nn.Module]:
    """The batch norms of the backbone and of any copy of the model, such as a teacher."""
    added = tuple(f"{path}." for path in method.config.parts.values())
    norms = {name: m for name, m in method.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    own = {name.partition(".")[2] for name in norms if name.startswith("model.") and not name.startswith(added)}
    if not own:
        raise UserError(f"freeze_batch_norm cannot act on {method.config.backbone}, which has none")
    return [module for name, module in norms.items() if name.partition(".")[2] in own]


class Stepper:
    """The method's `precision` is resolved."""

    def __init__(self, method: Method, world: World) -> None:
        self.method, self.world = method.to(world.device), world
        self.config, self.steps = config, steps = method.config, method.task.steps
        speed_up_convolutions(method, config.backbone)
        if (world.device.type, config.precision) == ("cpu", "bfloat16"):
            for module in method.modules():  # there, two plain products are several times faster than fused attention
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        self.groups = optimisation.groups_of(method)
        self.optimiser = optimisation.build_optimiser(method, self.groups)
        self.head_steps, self.body_trains = round(config.head_first * steps), True
        self.rate_factor = partial(optimisation.rate_factor, config, steps, start=self.head_steps)  # the backbone's
        self.schedule = self._schedule(0)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=config.precision == "float16")
        self.frozen_norms = _backbone_norms(method) if config.freeze_batch_norm else []
        self.small_steps, size = small_steps(config, steps)
        self.half_size = HalfSize(method, size) if self.small_steps else None
        averages = config.average_from is not None
        self.average = AveragedModel(method.model, multi_avg_fn=_average, use_buffers=True).eval() if averages else None
        # DDP must be told if a parameter can go without a gradient. In a user's method that may vary from step to step.
        self.is_users = type(method) not in METHODS.values()  # its forward may also take gradients of its own
        self.some_unused = bool(self.head_steps) or self.is_users
        self.train_mode()

    def _schedule(self, step: int) -> LambdaLR:
        waits = (self.groups[group["params"][0]] in optimisation.BODY for group in self.optimiser.param_groups)
        factors = [self.rate_factor if late else partial(self.rate_factor, start=0) for late in waits]
        return LambdaLR(self.optimiser, factors, last_epoch=step - 1)  # type: ignore[arg-type]

    @cached_property
    def forward(self) -> Any:
        module = self.world.replicate(self.method, self.some_unused)
        if not self.config.compile:
            return module
        return torch.compile(module, mode="reduce-overhead" if self.world.device.type == "cuda" else None)

    @property
    def model(self) -> nn.Module:
        """The one to score and to keep."""
        return self.average.module if self.average and self.average.n_averaged else self.method.model

    def train_mode(self) -> None:
        self.method.train()
        for norm in self.frozen_norms:
            norm.eval()

    def _losses(self, forward: Any, batch: Batch, progress: float) -> Losses:
        views = self.method.views(batch, progress)
        with autocast(self.world.device, self.config.precision):
            return forward(batch, *views)

    def rehearse(self, batch: Batch) -> None:
        """An eager forward that changes nothing. Bad settings fail here, and `auto` chooses before any tracing."""
        buffers = {name: x.clone() for name, x in self.method.named_buffers()}
        with torch.set_grad_enabled(self.world.size > 1 or self.is_users):
            if self.half_size:
                self._losses(self.method.eval(), self.half_size.shrunk(batch), 0)
            losses = self._losses(self.method.eval(), batch, 0)
        if not (isinstance(losses, dict) and "loss" in losses and all(_is_scalar(x) for x in losses.values())):
            raise UserError(f'{self.config.method}\'s forward must return a dict of scalar tensors, with "loss" in it')
        if self.world.size > 1:
            gradients = torch.autograd.grad(losses["loss"], list(self.groups), allow_unused=True)
            self.some_unused |= any(gradient is None for gradient in gradients)
        for name, x in self.method.named_buffers():
            x.detach().copy_(buffers[name])
        self.train_mode()

    def step(self, step: int, batch: Batch) -> Losses:
        """Randomness depends on the seed, the step and the rank alone, so a resumed run repeats it."""
        config, forward = self.config, self.forward
        torch.manual_seed(int(np.random.SeedSequence([config.seed, 2, step, self.world.rank]).generate_state(1)[0]))
        if self.body_trains != (step >= self.head_steps):
            self.body_trains = not self.body_trains
            for parameter, group in self.groups.items():
                parameter.requires_grad_(self.body_trains or group not in optimisation.BODY)
        self.optimiser.zero_grad()
        small = self.half_size if step < self.small_steps else None
        losses = self._losses(forward, small.shrunk(batch) if small else batch, step / self.steps)
        report = dict(zip(losses, torch.stack([loss.detach().float() for loss in losses.values()]), strict=True))
        self.scaler.scale(losses["loss"]).backward()
        if config.clip_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(list(self.groups), config.clip_norm)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.schedule.step()
        with torch.no_grad():
            if small:
                small.confine_masks()
            self.method.after_step(step)
            if self.average and step >= int(config.average_from * self.steps):
                self.average.update_parameters(self.method.model)
        return report

    def _module_tensors(self) -> dict[str, Tensor]:
        average = self.average.state_dict(prefix="average.") if self.average else {}
        return self.method.state_dict(prefix="method.") | average

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        return self._module_tensors() | optimisation.optimiser_tensors(self.optimiser)

    def restore(self, step: int, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        for name, tensor in self._module_tensors().items():
            tensor.copy_(tensors[name])
        optimisation.restore_optimiser(self.optimiser, tensors)
        self.schedule = self._schedule(step)
        self.scaler.load_state_dict(scaler)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0
