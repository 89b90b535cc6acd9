"""One record for each op. Registration, `auto`, `freqdg check`, the FLOP counter and the benchmark all read it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]
Layouts = list[tuple[Sequence[int], torch.dtype]]

OPS: dict[str, "Op"] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """An op as it is registered:

    freqdg::NAME(*inputs, *options, backend) -> outputs
    freqdg::NAME_backward(grad, *inputs, *kept, *options, needs, backend) -> one gradient per input

    Only the first output is differentiable. A gradient that `needs` leaves out comes back empty.
    """

    name: str
    module: str  # the file that holds it in each back end's package
    inputs: tuple[str, ...]
    shared: tuple[str, ...] = ()  # the inputs that have no batch axis; every other tensor's is axis 0
    options: Mapping[str, type] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("out",)
    kept: tuple[str, ...] = ()  # the outputs that the backward reads
    describe: Callable[..., Layouts]  # checks (*inputs, *options), and gives the outputs' shapes and dtypes
    flops: Callable[..., tuple[float, float]]  # of the same: the forward's, and the backward's
    has_backward: bool = True  # without a fused one, autograd runs through the reference
    lacks_last: bool = False  # its back ends take one more input, and get None for it
    cpu_float32_only: bool = False  # it has no other kernel
    waits: bool = False  # the reference's forward waits for the GPU, so no CUDA graph can hold it

    # The rest is about calls as users make them: `function(*inputs, **options)`.
    function: Callable[..., Tensor]
    plain: Callable[..., Tensor]  # the same in plain PyTorch, as one would write it: the route to beat
    examples: tuple[tuple[Shapes, dict[str, Any]], ...]  # what `freqdg check` runs
    # For `freqdg bench`: from the first input's shape and some keywords, a call's shapes and options.
    call_on: Callable[..., tuple[Shapes, dict[str, Any]]] | None = None
    takes_complex: bool = False
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # of batched inputs that do not follow the data's
    # Turns normal random inputs into ones on which the tolerances are promised.
    condition: Callable[["Case", list[Tensor], torch.Generator], list[Tensor]] = lambda _, tensors, __: tensors
    tolerances: tuple[float, float] = (1e-5, 1e-4)  # in float32, for the output and for gradients
    follows_tf32: bool = False  # on a GPU it takes TF32 products where torch allows them
    least_norm: Callable[[Shapes], float] = lambda _: 1e-300  # errors are relative to a result's norm, or to this
    has_signed_path: Callable[[Shapes], bool] = lambda _: False  # negative inputs take other code
    note: Callable[["Case"], str] = lambda _: ""  # for a label: what the first shape leaves open

    # A probe repeats a registered call with the options that decide its code, and these in place of the others.
    deciding: tuple[str, ...] = ()
    stand_ins: Callable[[Shapes], dict[str, Any]] = lambda _: {}

    @cached_property
    def kept_indices(self) -> list[int]:
        return [self.outputs.index(name) for name in self.kept]

    def for_back_end(self, arguments: Sequence[Any], first: int = 0) -> Sequence[Any]:
        """`first` is where the inputs start."""
        end = first + len(self.inputs)
        return (*arguments[:end], None, *arguments[end:]) if self.lacks_last else arguments

    def deciding_options(self, arguments: Sequence[Any]) -> dict[str, Any]:
        options = zip(self.options, arguments[len(self.inputs) :], strict=True)
        return {name: value for name, value in options if name in self.deciding}


def allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def multiplies(dtype: torch.dtype, device: torch.device) -> bool:
    """Elsewhere torch falls back on a scalar loop, which takes minutes for one large product."""
    query = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    return device.type != "cpu" or not query or bool(getattr(torch.ops.mkldnn, query)())


@dataclass(frozen=True)
class Case:
    """One call of an op, as users make it. Shared inputs are float32."""

    op: str
    shapes: Shapes
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    signed: bool = False  # for an op that has a signed path: the inputs take it

    @classmethod
    def observed(cls, op: Op, arguments: Sequence[Any]) -> "Case":
        """From a back end's arguments."""
        shapes = tuple(tuple(map(int, x.shape)) for x in arguments[: len(op.inputs)])
        return cls(op.name, shapes, op.deciding_options(arguments) | op.stand_ins(shapes), arguments[0].dtype)

    @property
    def record(self) -> Op:
        return OPS[self.op]

    @property
    def deciding(self) -> str:
        options = ((name, self.options.get(name, False)) for name in self.record.deciding)
        return "".join(f", {name}" + f" {value}" * (value is not True) for name, value in options if value)

    @property
    def label(self) -> str:
        return f"{self.op} {list(self.shapes[0])}{self.record.note(self)}{self.deciding}"

    def with_batch(self, batch: int) -> "Case":
        pairs = zip(self.record.inputs, self.shapes, strict=True)
        return replace(self, shapes=tuple(s if name in self.record.shared else (batch, *s[1:]) for name, s in pairs))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.record.function(*inputs, **self.options)

    def plain(self, *inputs: Tensor) -> Tensor:
        if multiplies(self.dtype, inputs[0].device):
            return self.record.plain(*inputs, **self.options)
        widened = (x.float() if x.dtype == self.dtype else x for x in inputs)
        return self.record.plain(*widened, **self.options).to(self.dtype)

    def ghosts(self) -> list[Tensor]:
        """The inputs on the meta device."""
        op = self.record
        dtypes = (torch.float32 if name in op.shared else op.dtypes.get(name, self.dtype) for name in op.inputs)
        return [
            torch.empty(shape, dtype=dtype, device="meta", requires_grad=op.has_backward)
            for shape, dtype in zip(self.shapes, dtypes, strict=True)
        ]

    def inputs(self, device: torch.device | str, seed: int = 0) -> list[Tensor]:
        generator, ghosts = torch.Generator().manual_seed(seed), self.ghosts()
        tensors = self.record.condition(self, [_normal(ghost, generator) for ghost in ghosts], generator)
        return [x.to(device, g.dtype).requires_grad_(g.requires_grad) for x, g in zip(tensors, ghosts, strict=True)]

    def gradient(self, device: torch.device | str) -> Tensor | None:
        """One to feed the backward, if there is a fused one."""
        if not self.record.has_backward:
            return None
        return _normal(self(*self.ghosts()), torch.Generator().manual_seed(1)).to(device, self.dtype)

    def tolerances(self, device: torch.device) -> tuple[float, float]:
        """For the output and for gradients."""
        if self.dtype == torch.bfloat16:
            return 2e-2, 2e-2
        if self.dtype in (torch.float16, torch.complex32) or (self.record.follows_tf32 and allows_tf32(device)):
            return 3e-3, 3e-3
        return self.record.tolerances


def _normal(like: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.complex64 if like.is_complex() else torch.float32
    return torch.randn(like.shape, dtype=dtype, device="cpu", generator=generator)
