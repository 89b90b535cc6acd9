"""From a configuration to its model, inside its method."""

from pathlib import Path

from torch import nn

from freqdg.errors import blamed_on
from freqdg.models import ModelSpec, build_model
from freqdg.models.weights import named_heads
from freqdg.training.config import Config
from freqdg.training.methods.base import Method, Task
from freqdg.training.origin import Origin, read_origin
from freqdg.training.run_folder import read_tensors


def model_spec(config: Config, num_classes: int) -> ModelSpec:
    if config.init_from:
        return read_origin(config.init_from).spec_for(config, num_classes)
    return ModelSpec(config.backbone, num_classes, config.image_size, **config.architecture())


def _fine_tuned(origin: Origin, spec: ModelSpec, config: Config, task: Task) -> nn.Module:
    new_head = not origin.has_classes(task.classes)
    if not origin.extension:
        return config._method.extend(build_model(spec, False, origin.path, new_head), config)
    model = config._method.extend(build_model(spec, False), config)
    heads = tuple(named_heads(model)) if new_head else ()
    fresh = {name: x for name, x in model.state_dict().items() if name.startswith(heads)}
    with blamed_on(f"could not load {origin.path}"):
        model.load_state_dict(read_tensors(origin.path)[0] | fresh)
    return model


def build_method(config: Config, task: Task, with_weights: bool = True) -> Method:
    """Without `with_weights` it starts at random: for a run that is about to restore its own, or for timing."""
    spec = model_spec(config, len(task.classes))
    if with_weights and config.init_from:
        model = _fine_tuned(read_origin(config.init_from), spec, config, task)
    else:
        weights = Path(config.weights) if config.weights and with_weights else None
        model = config._method.extend(build_model(spec, config.pretrained and with_weights, weights), config)
    return config._method(model, config, task)
