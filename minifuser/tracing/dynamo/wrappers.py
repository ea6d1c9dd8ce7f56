"""Has AOTAutograd describe its wrappers of a forward and a backward pass, and builds them again from that.

The description is an entry of AOTAutogradCache, without the compiled graphs.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.runtime_wrappers import EffectTokensWrapper
from torch._inductor.output_code import OutputCode

from minifuser.tracing.aten.absent_gradients import Runner
from minifuser.tracing.dynamo.lean import lean_wrappers

_LISTINGS = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")


@contextlib.contextmanager
def describing() -> Iterator[list[Any]]:
    """Open while AOTAutograd compiles one graph. The list gets the description, and torch's own cache is
    neither read nor written."""
    found: list[Any] = []
    make_entry = AOTAutogradCache.make_entry

    def describe(compiled_fw_func: Any, compiled_bw_func: Any, *args: Any, **kwargs: Any) -> None:
        entry: Any = make_entry(OutputCode(), compiled_bw_func and OutputCode(), *args, **kwargs)
        metadata = copy.copy(entry.runtime_metadata)
        metadata.tokens = dict.fromkeys(metadata.tokens)  # they order effects, and only their count is read
        found.append(dataclasses.replace(entry, runtime_metadata=metadata, **dict.fromkeys(_LISTINGS)))

    with (
        config.patch(
            force_autograd_cache=True,
            bundled_autograd_cache=True,
            force_non_lazy_backward_lowering=True,
        ),
        mock.patch.object(aot_autograd, "should_use_local_autograd_cache", lambda: True),
        mock.patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: ("minifuser", [])),
        mock.patch.multiple(AOTAutogradCache, make_entry=describe, _lookup=_nothing, save=_nothing),
    ):
        yield found


def _nothing(*_: object, **__: object) -> None:
    return None


def wrap(
    description: Any, forward: Runner, backward: Runner | None, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """What AOTAutograd gave for these passes. Its guards are added for the sizes among `inputs`."""
    # Compiled autograd takes functions with one id for the same.
    settings = dataclasses.replace(description.sanitized_aot_config, aot_id=next(aot_autograd.AOT_COUNTER))
    if (metadata := description.runtime_metadata).tokens:  # Inductor has none by now, so torch forgets them
        forward = EffectTokensWrapper().post_compile(forward, settings, runtime_metadata=metadata)
    entry = dataclasses.replace(
        description,
        compiled_fw=_loading(description.compiled_fw, forward),
        compiled_bw=backward and _loading(description.compiled_bw, torch._dynamo.disable(backward)),
    )
    with lean_wrappers(inputs):
        boxed = entry.wrap_post_compile(list(inputs), settings, {})

    def run(*arguments: Any) -> Any:
        return boxed(list(arguments))

    wrapped: Callable[..., Any] = torch._dynamo.disable(run)
    return wrapped


def _loading(stored: Any, run: Runner) -> SimpleNamespace:
    return SimpleNamespace(**vars(stored), load=lambda _: run, post_compile=lambda *_: run)
