"""`convert`: a model's norms become ours. Each module changes its class in place, so its parameters, its
hooks and all references to it stay as they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from minifuser.errors import InputError
from minifuser.nn import huggingface, modules

_TORCH_TYPES: dict[type[Module], type[Module]] = {
    torch.nn.LayerNorm: modules.LayerNorm,
    torch.nn.RMSNorm: modules.RMSNorm,
    torch.nn.GroupNorm: modules.GroupNorm,
    torch.nn.BatchNorm1d: modules.BatchNorm1d,
    torch.nn.BatchNorm2d: modules.BatchNorm2d,
    torch.nn.BatchNorm3d: modules.BatchNorm3d,
    torch.nn.InstanceNorm1d: modules.InstanceNorm1d,
    torch.nn.InstanceNorm2d: modules.InstanceNorm2d,
    torch.nn.InstanceNorm3d: modules.InstanceNorm3d,
}
_BOOKKEEPING = frozenset(vars(Module()))


@dataclass(frozen=True)
class Conversion:
    converted: tuple[str, ...]  # names, as in `named_modules`
    skipped: dict[str, str]  # the norms that were left, and why

    def __str__(self) -> str:
        reasons = (f"  {name or '(the model)'}: {reason}" for name, reason in self.skipped.items())
        return "\n".join([f"converted {len(self.converted)}, skipped {len(self.skipped)}", *reasons])


def convert(
    model: Module, mapping: Mapping[type[Module], Callable[[Any], Module]] | None = None
) -> Conversion:
    """Changes `model` in place. `mapping` takes an exact type to a function that, given such a module, makes
    the one that it should become. That one supplies its class and its settings, but not its tensors."""
    if not isinstance(model, Module):
        raise InputError(f"convert: model: expected a torch.nn.Module, got {type(model).__name__}")
    mapping = mapping or {}
    swaps: dict[str, tuple[Module, Module | None]] = {}
    skipped = {}
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in mapping and (
            kind.__module__.startswith("minifuser.") or not _looks_like_a_norm(module)
        ):
            continue
        if "forward" in vars(module):
            skipped[name] = f"this {kind.__name__} has had its forward replaced"
        elif kind in mapping:
            swaps[name] = module, _checked(module, mapping[kind](module))
        elif kind in _TORCH_TYPES:
            swaps[name] = module, None
        elif (
            kind.__module__.startswith("transformers.")
            and (template := huggingface.stand_in(module)) is not None
        ):
            swaps[name] = module, template
        elif base := next((base for base in _TORCH_TYPES if isinstance(module, base)), None):
            skipped[name] = f"{kind.__name__} is a subclass of {base.__name__}, and may mean something else"
        else:
            skipped[name] = f"{kind.__name__} is not a norm that minifuser knows"

    for module, template in swaps.values():  # only now, so that a bad mapping changes nothing
        _become(module, template)
    return Conversion(tuple(swaps), skipped)


def _looks_like_a_norm(module: Module) -> bool:
    named = "Norm" in type(module).__name__ and not module._modules
    return named or isinstance(module, tuple(_TORCH_TYPES))


def _checked(module: Module, template: object) -> Module:
    entry = f"convert: mapping[{type(module).__name__}]"
    if not isinstance(template, Module):
        raise InputError(f"{entry}: expected it to return a module, got {type(template).__name__}")
    expected, given = _state_shapes(module), _state_shapes(template)
    if given != expected:
        raise InputError(
            f"{entry}: expected a module with the parameters and buffers {expected}, got {given}"
        )
    if missing := template._modules.keys() - module._modules.keys():
        raise InputError(f"{entry}: expected a module with no new submodules, got one with {sorted(missing)}")
    return template


def _state_shapes(module: Module) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in (*module.named_parameters(), *module.named_buffers())}


def _become(module: Module, template: Module | None) -> None:
    module.__class__ = _TORCH_TYPES[type(module)] if template is None else type(template)
    if template is not None:
        vars(module).update({name: x for name, x in vars(template).items() if name not in _BOOKKEEPING})
        # Only the absent ones, such as a bias of None, can be missing.
        for name in template._parameters:
            module._parameters.setdefault(name, None)
        for name in template._buffers:
            module._buffers.setdefault(name, None)
