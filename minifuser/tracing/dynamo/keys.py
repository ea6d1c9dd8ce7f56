"""The key of a stored graph: all that tracing and planning may read. What it cannot describe is not stored.

AOTAutograd's own key is not used. It imports all of Inductor, trusts custom ops, and leaves out the offsets
and overlaps of inputs, and the switches that pick a kernel for attention.
"""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache as NoKey
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.backends import cuda, cudnn, mkldnn, opt_einsum
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as fx_config

from minifuser.devices.cuda import device_model
from minifuser.devices.disk_cache import IMPORTED_AT
from minifuser.options import Options
from minifuser.runtime.inputs import PLAIN_TENSORS
from minifuser.tracing.dynamo.guards import held_tensors
from minifuser.tracing.dynamo.updates import example

_PACKAGE, _TORCH = Path(__file__).parents[2], str(Path(torch.__file__).parent) + os.sep
_LITERALS = (NoneType, EllipsisType, bool, int, float, complex, str, torch.Size)
_LITERALS_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_NAMESPACES = ("aten", "prims")  # another op's shapes and gradient are its owner's Python
_BUILTIN_MODULES = ("torch", "_operator", "math", "builtins")
_CALLING_BODIES = ("cond", "while_loop", "tag_activation_checkpoint", "wrap_with_autocast")
_SWITCHES = (_enter_autocast, _exit_autocast, _enter_inference_mode, _exit_inference_mode)
_ANNOTATIONS = ("custom", "recompute", "tensor_dict")  # the keys of a node's `meta` that tracing reads


def graph_key(module: GraphModule, inputs: Sequence[Any], options: Options, on_cpu: bool) -> str | None:
    """For a graph of Dynamo's, inside its backend."""
    try:
        _check_context(module)
        parts = [*_graph(module, _held(module)), *_inputs(module, inputs), *_sizes(), *_state()]
    except NoKey as reason:
        logging.getLogger("minifuser").debug("a graph is not stored: %s", reason)
        return None
    parts += [build_key(), describe_devices(gpus(module)), repr((options, on_cpu))]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@cache
def build_key() -> str:
    """Our version and source, and the versions of what shapes a trace."""
    versions = sorted({each.version for each in metadata.distributions(name="minifuser")})
    versions += [sys.version, torch.__version__, torch.version.git_version]
    digest = hashlib.sha256(repr(versions).encode())
    for path in _sources():
        digest.update(f"\0{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def gpus(module: GraphModule) -> list[int]:
    nodes = (node for x in module.modules() if isinstance(x, GraphModule) for node in x.graph.nodes)
    return sorted({x.device.index for x in map(example, nodes) if isinstance(x, Tensor) and x.is_cuda})


def describe_devices(indices: Sequence[int]) -> str:
    return repr([(index, device_model(index)) for index in indices])


@cache
def _sources() -> list[Path]:
    return sorted(x for x in _PACKAGE.rglob("*.*") if "__pycache__" not in x.parts and x.is_file())


def _is_source_running() -> bool:
    """After an edit or an upgrade, this process would store the old code's work under the new code's key."""
    try:
        return not any(IMPORTED_AT < path.stat().st_ctime <= time.time() for path in _sources())
    except OSError:
        return False


def _check_context(module: GraphModule) -> None:
    if (context := TracingContext.try_get()) is None or "dynamo_compile_id" not in module.meta:
        raise NoKey("it does not come from Dynamo")
    obstacles = {
        "torch's caches are off": torch.compiler.config.force_disable_caches
        or not config.enable_autograd_cache,
        "MINIFUSER_DUMP is set": os.environ.get("MINIFUSER_DUMP"),
        "it is split for DDP": context.fakify_first_call or context.ddp_optimizer_ctx,
        "hooks on saved tensors are traced with it": hasattr(module, "saved_tensors_hooks_pack_0"),
        "it is inside a transform": torch._C._are_functorch_transforms_active(),
        "minifuser's source has changed since it was imported": not _is_source_running(),
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        raise NoKey(reason)


def _text(x: Any) -> str:
    if isinstance(x, Node):
        return f"%{x.name}"
    if type(x) in _LITERALS or type(x) in _LITERALS_OF_TORCH:
        return repr(x)
    if isinstance(x, list | tuple):
        return f"{type(x).__name__}({', '.join(map(_text, x))})"
    if isinstance(x, dict):
        return f"dict({_text(list(x.items()))})"
    if isinstance(x, slice):
        return f"slice({_text((x.start, x.stop, x.step))})"
    raise NoKey(f"it depends on a {type(x).__name__}")


def _held(module: GraphModule) -> dict[int, int]:
    """The position of each tensor that AOTAutograd takes from the module for an input, by its id."""
    return {id(x): position for position, x in enumerate(held_tensors(module))}


def _graph(module: GraphModule, held: dict[int, int]) -> Iterator[str]:
    if "_checkpoint_context_fn" in module.meta:
        raise NoKey("a checkpoint has a policy")
    for node in module.graph.nodes:
        annotations = [node.meta.get(key) for key in _ANNOTATIONS]
        yield f"{node.name} = {node.op} {_target(node)} {_text((node.args, node.kwargs, annotations))}"
        if node.op == "get_attr":
            if isinstance(found := getattr(module, node.target, None), GraphModule):
                yield from _graph(found, {})
            elif id(found) in held:
                yield f"{held[id(found)]} {_traced_layout(node)}"
            else:
                raise NoKey(f"it holds the constant {node.target}")


def _target(node: Node) -> str:
    target: Any = node.target
    if node.op == "call_module":
        raise NoKey(f"it calls the module {target}")
    if node.op == "call_method" and not _is_torchs(getattr(Tensor, target, None)):
        raise NoKey(f"it calls the method {target}")
    if node.op == "call_method":
        _check_callees(getattr(Tensor, target), set())
    if node.op != "call_function":
        return str(target)
    if isinstance(target, HigherOrderOperator):
        is_known = target.name() in _CALLING_BODIES
    elif isinstance(target, OpOverload | OpOverloadPacket):
        is_known = str(target).partition(".")[0] in _NAMESPACES
    else:
        is_known = _is_torchs(target)
    if not is_known:
        raise NoKey(f"it calls {target}")
    if isinstance(target, OperatorBase | OpOverloadPacket):
        return str(target)
    if target not in _SWITCHES:
        check_node_safe(node)
    _check_callees(target, set())
    return f"{target.__module__}.{target.__qualname__} {target.__name__}"


def _check_callees(function: Any, seen: set[str]) -> None:
    """Dynamo does not look into torch's own Python, which may call a function that a user has replaced."""
    if not isinstance(function, FunctionType):
        return
    for name in set(function.__code__.co_names) - seen:
        seen.add(name)
        for callee in (vars(space).get(name) for space in (torch, torch.nn.functional, Tensor)):
            if isinstance(callee, FunctionType | MethodType | partial) and not _is_torchs(callee):
                raise NoKey(f"torch's {name} has been replaced")
            _check_callees(callee, seen)


def _is_torchs(function: Any) -> bool:
    """Its name alone could be a wrapper's copy."""
    if isinstance(function, FunctionType):
        wrapped = getattr(function, "__wrapped__", None)
        return function.__code__.co_filename.startswith(_TORCH) and (not wrapped or _is_torchs(wrapped))
    if isinstance(function, MethodDescriptorType | WrapperDescriptorType):
        return function.__objclass__ is torch._C.TensorBase
    is_builtin = isinstance(function, BuiltinFunctionType) or function is torch.Size
    return is_builtin and str(function.__module__).partition(".")[0] in _BUILTIN_MODULES


def _inputs(module: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    memories: dict[int, int] = {}
    tensors: dict[int, int] = {}

    def describe(x: Tensor) -> tuple[Any, ...]:
        if type(x) not in PLAIN_TENSORS or x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise NoKey(f"an input is a {type(x).__name__}, or is not dense")
        memory = x.untyped_storage()
        return (
            (type(x), x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()),
            (x.requires_grad, x.is_leaf and x.grad_dtype, x.is_inference(), memory.nbytes()),
            (tensors.setdefault(id(x), len(tensors)), memories.setdefault(memory._cdata, len(memories))),
            x._base is not None and (torch._C._autograd._get_creation_meta(x), describe(x._base)),
        )

    yield from (repr(describe(x)) for x in held_tensors(module))
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(x, Tensor):
            yield f"{describe(x)} {_traced_layout(node)}"
        elif isinstance(x, torch.SymInt) and x.node.hint is not None:
            yield repr((x.node.expr, x.node.hint))
        else:
            raise NoKey(f"an input is a {type(x).__name__}")


def _traced_layout(node: Node) -> str:
    if not isinstance(fake := example(node), Tensor) or fake.layout != torch.strided or fake.is_nested:
        raise NoKey(f"{node.name} was not traced as a dense tensor")
    return repr((fake.shape, fake.stride(), fake.storage_offset()))


def _sizes() -> Iterator[str]:
    """What is known about the symbols. Their examples steer the plan, and with it the rounding."""
    mode: Any = TracingContext.get().fake_mode
    sizes = mode.shape_env
    yield from (str(guard.expr) for guard in sizes.guards)
    for known in (sizes.backed_var_to_val, sizes.var_to_range, sizes.replacements):
        yield repr(sorted(map(repr, known.items())))


def _state() -> Iterator[str]:
    # Grad mode, autocast, determinism, the default dtype and the precision of products.
    yield str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())
    yield _text(
        [
            [torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()],
            [torch.autograd.forward_ad._current_level, torch._C._is_fwd_grad_enabled()],
            [
                torch._C._autograd._top_saved_tensors_default_hooks(True) is None,
                torch._C._is_view_replay_enabled(),
            ],
            [torch.get_default_device(), torch.cuda.is_initialized() and torch.cuda.current_device()],
            [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()],
            [cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()],
            [torch._C._get_sdp_priority_order(), torch.backends.mha.get_fastpath_enabled()],
            [cudnn.enabled, cudnn.deterministic, cudnn.benchmark, mkldnn.enabled],
            [torch._C._has_cudnn and torch._C._cudnn.getRuntimeVersion()],
            [opt_einsum.enabled, opt_einsum.strategy],
            sorted((name, x) for name, x in os.environ.items() if name.startswith("TORCH_")),
            config.get_config_copy(),
        ]
    )
    for settings in (dynamo_config, fx_config, inductor_config):
        yield repr(
            [(name, x) for name, x in settings.get_config_copy().items() if isinstance(x, int | float)]
        )
