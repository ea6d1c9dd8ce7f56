"""How AOTAutograd is set up: it turns a function into a forward and a backward graph of ATen ops."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from torch._functorch import config
from torch._guards import TracingContext
from torch._higher_order_ops import effects
from torch._inductor import config as inductor_config
from torch.fx import GraphModule

from minifuser.tracing.aten.composites import as_in_eager
from minifuser.tracing.aten.decompositions import decompositions
from minifuser.tracing.aten.modes import keeping_modes
from minifuser.tracing.aten.partition import partition

# Takes "inference", "forward" or "backward", and that graph.
Compiler: TypeAlias = Callable[[str, GraphModule], Callable[[list[Any]], Any]]


@contextlib.contextmanager
def tracing_aten() -> Iterator[None]:
    """Open while AOTAutograd traces."""
    with (
        as_in_eager(),
        keeping_modes(),
        _keeping_linalg_errors(),
        # Under no_grad the tracer would drop a draw that only the backward pass reads, and renumber the rest.
        inductor_config.patch(fallback_random=True),
        # A gradient mostly comes in its result's layout, and is copied if it was traced in another.
        config.patch(guess_tangent_strides_as_outputs=True),
    ):
        yield


@contextlib.contextmanager
def _keeping_linalg_errors() -> Iterator[None]:
    """Torch 2.11 drops the op that raises them, since it has no result."""
    check = "aten::_linalg_check_errors"
    with contextlib.ExitStack() as stack:
        if effects._get_effect(check) is None:
            stack.callback(effects._register_effectful_op(check, effects._EffectType.ORDERED).destroy)
        yield


def aot_options(compiler: Compiler, on_cpu: bool) -> dict[str, Any]:
    return {
        "inference_compiler": lambda module, _: compiler("inference", module),
        "fw_compiler": lambda module, _: compiler("forward", module),
        "bw_compiler": lambda module, _: compiler("backward", module),
        "partition_fn": partial(partition, on_cpu),
        "decompositions": decompositions(on_cpu),
        "keep_inference_input_mutations": True,
    }


def take_donated_inputs() -> Sequence[int]:
    """The saved tensors that only the backward graph being compiled can see. The caller must spare them under
    `retain_graph`, which AOTAutograd would refuse if it still knew of them."""
    metadata: Any = getattr(TracingContext.try_get(), "fw_metadata", None)
    if donated := (config.donated_buffer and getattr(metadata, "bw_donated_idxs", None)) or ():
        metadata.bw_donated_idxs = []
    return donated
