"""One input shape's forward and backward graphs, and the autograd function that replays them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from .capture import GraphPool
from .structure import StageStructure


@dataclass(frozen=True)
class Segment:
    """The part of a stage that is captured, as a function of its input and its drop-path scales."""

    function: Callable[..., Tensor]
    structure: StageStructure
    requires_grad: tuple[bool, ...]  # for each parameter; empty in inference
    first_parameter: int  # in `structure.parameters`; earlier ones are outside the segment
    autocast_dtype: torch.dtype | None

    def run(self, x: Tensor, *scales: Tensor) -> Tensor:
        # A cached cast would be left out of the graph, which would then miss updates of the weight.
        with torch.autocast(
            x.device.type, self.autocast_dtype, self.autocast_dtype is not None, cache_enabled=False
        ):
            return self.function(x, *scales)

    def select_trainable(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return the trainable parameters sorted by shape, so that few calls split their flat gradient."""
        trainable = (parameter for parameter in parameters[self.first_parameter :] if parameter.requires_grad)
        return sorted(trainable, key=attrgetter("shape"))


def compute_gradients(
    output: Tensor, sources: Sequence[Tensor], gradient: Tensor, create_graph: bool = False
) -> list[Any]:
    """Return the gradient of each source, or None where it requires none."""
    with torch.autocast(output.device.type, enabled=False):
        required = [source for source in sources if source.requires_grad]
        gradients = iter(torch.autograd.grad(output, required, gradient, create_graph=create_graph))
    return [next(gradients) if source.requires_grad else None for source in sources]


class CapturedSegment:
    """The graphs of one input shape. Their tensors alias the pool, and are valid until another replay."""

    def __init__(
        self, segment: Segment, inputs: Sequence[Tensor], pool: GraphPool, needs_gradient: bool
    ) -> None:
        self.trainable = segment.select_trainable(segment.structure.parameters) if needs_gradient else []
        self._stacked_shapes = [
            (len(list(run)), *shape) for shape, run in groupby(self.trainable, attrgetter("shape"))
        ]
        # Under inference mode, the static tensors could not be written to outside of it.
        with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):
            _run_warmup(segment, inputs)
            # New aliases: autograd ties a leaf to the stream of its first use, which must be the capture's.
            with _detach_parameters(segment) as parameters:
                x, output = self._capture_forward(segment, inputs, pool)
                if needs_gradient:
                    self._capture_backward(output, [x, *parameters], pool)

    def replay_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        for static_input, value in zip(self.inputs, inputs, strict=True):
            static_input.copy_(value)
        self.forward_graph.replay()
        return self.output.clone()

    def replay_backward(self, gradient: Tensor) -> tuple:
        """Return the gradients of the input and of `trainable`, as copies: autograd may keep them."""
        self.grad_output.copy_(gradient)
        self.backward_graph.replay()
        grad_x, flat = (None if static is None else static.clone() for static in self.gradients)
        stacks = () if flat is None else flat.split_with_sizes(list(map(math.prod, self._stacked_shapes)))
        pairs = zip(stacks, self._stacked_shapes, strict=True)
        return grad_x, *chain.from_iterable(stack.view(shape).unbind() for stack, shape in pairs)

    def _capture_forward(
        self, segment: Segment, inputs: Sequence[Tensor], pool: GraphPool
    ) -> tuple[Tensor, Tensor]:
        def run_forward() -> tuple[list[Tensor], Tensor]:
            static = [_allocate_like(tensor) for tensor in inputs]
            return static, segment.run(*static)

        self.forward_graph, (static, output) = pool.capture(run_forward)
        self.inputs, self.output = (
            [pool.create_unowned_alias(tensor.detach()) for tensor in static],
            pool.create_unowned_alias(output.detach()),
        )
        return static[0], output

    def _capture_backward(self, output: Tensor, sources: list[Tensor], pool: GraphPool) -> None:
        def run_backward() -> tuple:
            grad_output = _allocate_like(output.detach())
            grad_x, *gradients = compute_gradients(output, sources, grad_output)
            return grad_output, grad_x, _flatten_dense_tensors(gradients) if gradients else None

        self.backward_graph, (grad_output, *gradients) = pool.capture(run_backward)
        self.grad_output = pool.create_unowned_alias(grad_output)
        self.gradients = [
            None if tensor is None else pool.create_unowned_alias(tensor) for tensor in gradients
        ]


@dataclass(eq=False)
class PendingBackward:
    """A replayed forward pass. While it exists, its activations occupy the pool."""

    captured: CapturedSegment


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pending: PendingBackward, segment: Segment, scales: tuple, x: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.pending, ctx.segment = pending, segment
        ctx.save_for_backward(x, *scales)
        return pending.captured.replay_forward((x, *scales))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        x, *scales = ctx.saved_tensors
        pending, ctx.pending = ctx.pending, None  # the backward graph overwrites the activations
        if pending and not torch.is_grad_enabled():
            return None, None, None, *pending.captured.replay_backward(gradient)
        return None, None, None, *_compute_gradients_eagerly(ctx.segment, x, scales, gradient)


def _compute_gradients_eagerly(
    segment: Segment, x: Tensor, scales: Sequence[Tensor], gradient: Tensor
) -> list[Any]:
    """Rerun `segment`, for a second backward pass after `retain_graph=True`, or for `create_graph=True`."""
    structure, create_graph = segment.structure, torch.is_grad_enabled()
    if not structure.is_current() or segment.requires_grad != tuple(
        p.requires_grad for p in structure.parameters
    ):
        raise RuntimeError(
            "MLT was moved, frozen or switched between train() and eval() after the forward pass that this "
            "backward pass must recompute. Run the backward pass first, or use cuda_graphs=False."
        )
    with torch.enable_grad(), structure.restore_statistics_on_exit():
        # Views, so that the originals' hooks run once, in the caller's backward pass.
        x, *aliases = (source.view_as(source) for source in (x, *structure.parameters))
        with structure.replace_parameters(aliases):
            output = segment.run(x, *scales)
        return compute_gradients(output, [x, *segment.select_trainable(aliases)], gradient, create_graph)


def _run_warmup(segment: Segment, inputs: Sequence[Tensor]) -> None:
    """Run forward and backward once on this thread: compilation and benchmarking cannot be captured."""
    with segment.structure.restore_statistics_on_exit(), _detach_parameters(segment) as parameters:
        x = inputs[0].detach().clone().requires_grad_(inputs[0].requires_grad and torch.is_grad_enabled())
        output = segment.run(x, *inputs[1:])
        if output.requires_grad:
            compute_gradients(output, [x, *parameters], torch.zeros_like(output))


@contextmanager
def _detach_parameters(segment: Segment) -> Iterator[list[Tensor]]:
    """Replace the parameters by detached aliases, and yield the segment's trainable ones."""
    aliases = [
        tensor.detach().requires_grad_(tensor.requires_grad) for tensor in segment.structure.parameters
    ]
    with segment.structure.replace_parameters(aliases):
        yield segment.select_trainable(aliases)


def _allocate_like(tensor: Tensor) -> Tensor:
    """Allocate without filling: in deterministic mode, `empty_like` and every replay would write NaN."""
    options: Any = torch.utils.deterministic
    was_filling, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    try:
        return torch.empty_like(tensor, requires_grad=tensor.requires_grad and torch.is_grad_enabled())
    finally:
        options.fill_uninitialized_memory = was_filling
