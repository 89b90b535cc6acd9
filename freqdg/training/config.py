"""The settings that every run has. A method's `Settings` adds its own."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr
from pydantic_core import to_jsonable_python

from freqdg.data import Catalog, open_dataset
from freqdg.errors import UserError
from freqdg.models.registry import belongs_to

READING = ("layout", "lists", "columns")  # how to read the data
PATHS = ("data", "weights", "init_from")
FROM_PYTHON = "python:data-sets"  # stands for `data` that was a mapping
MODEL_GROUPS = ("classifier", "filter", "enhancement")

# The upper bounds refuse a slip of the finger at once, where it would stall the machine.
Count = Annotated[int, Field(gt=0, le=10**9)]
Size = Annotated[int, Field(gt=0, le=1 << 15)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Config(BaseModel):
    """docs/training.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, validate_default=True)

    # The method's submodules that `rates` can name: group -> the submodule's path.
    parts: ClassVar[dict[str, str]] = {}
    _method: Any = PrivateAttr(None)  # the class that `method` names

    data: str | None = None
    target: str | None = None
    sources: Names = []
    layout: Literal["auto", "folders"] = "auto"
    lists: Names = []
    columns: dict[str, str] = {}
    skip_unreadable: bool = False
    method: str = "ffdi"
    backbone: str = "resnet18.tv_in1k"
    imports: Names = []
    pretrained: bool = True
    weights: str | None = None
    init_from: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0

    steps: Count | None = None
    epochs: Count | None = None
    evaluations: Size = 10
    batch_size: Size | None = None
    domain_batch_size: Size | None = None
    image_size: Annotated[int, Field(ge=16, le=4096)] = 224
    small_first: Fraction = 0.0
    flip: bool = True
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.4

    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: Amount = 0.001
    rates: dict[str, Amount] = {}
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    nesterov: bool = False
    weight_decay: Amount = 5e-4
    clip_norm: Positive | None = None
    schedule: Literal["step", "cosine"] = "step"
    drops: list[Fraction] = [0.8]
    warmup: Fraction = 0.0
    head_first: Fraction = 0.0
    average_from: Annotated[float, Field(ge=0, lt=1)] | None = None
    freeze_batch_norm: bool = False

    backend: Literal["auto", "reference", "native", "triton"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False

    @classmethod
    def from_plain(cls, settings: Mapping[str, Any]) -> Self:
        """As files and flags spell them: a list may stand for a tuple, and a string for a path or an enum."""
        return cls.model_validate_json(json.dumps(dict(settings), default=to_jsonable_python))

    def architecture(self) -> dict[str, Any]:
        """The fields of `ModelSpec` that the method sets."""
        return {}

    def idle(self) -> set[str]:
        """The keys that change nothing, given the others. A rate is `rates.GROUP`."""
        layers, inherits = self.architecture(), bool(self.init_from)
        acts = {
            "pretrained": not (self.weights or inherits or belongs_to(self.backbone, "digits")),
            "nesterov": self.optimizer == "sgd",
            "drops": self.schedule == "step",
            "rates.filter": layers.get("lff", inherits) or belongs_to(self.backbone, "gfnet"),
            "rates.enhancement": layers.get("lre", inherits),
        }
        strangers = {f"rates.{group}" for group in self.rates if group not in (*MODEL_GROUPS, *self.parts)}
        return strangers | {key for key, does in acts.items() if not does}

    def open_data(self, path: str | None = None) -> Catalog:
        """The run's data, or a copy of it at `path`."""
        if (path or self.data) == FROM_PYTHON:
            raise UserError("this run was given its data from Python")
        return open_dataset(path or self.data, self.layout, self.lists, self.columns)
