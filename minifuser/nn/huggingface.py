"""Stand-ins for the norms of `transformers`.

That library has a copy of each norm for each model. Some copies differ, in the formula or in the dtype of the
result, and their names do not tell. So a module is recognised by what it computes on a small input.
"""

import copy
import inspect
from typing import Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from minifuser.ir.dtypes import compute_dtype
from minifuser.nn import formulas
from minifuser.nn.eligibility import in_pytorch
from minifuser.nn.functional import layer_norm
from minifuser.nn.modules import LayerNorm, LayerNorm2d
from minifuser.nn.routes import normalize
from minifuser.nn.symbolic import record_call

DtypeRule: TypeAlias = Literal["promoted", "input", "half weight"]  # as in Llama, Gemma and T5

_HALVES = (torch.float16, torch.bfloat16)


def _output_dtype(rule: DtypeRule, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
    if x == weight or rule == "input":
        return x
    return weight if rule == "half weight" and weight in _HALVES else torch.promote_types(x, weight)


def _torch_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: int, dtype: torch.dtype) -> Tensor:
    wide = compute_dtype(x.dtype)
    gain = weight.to(wide) + offset if offset else weight.to(wide)
    return F.rms_norm(x.to(wide), weight.shape, gain, eps).to(dtype)


class TransformersRMSNorm(torch.nn.RMSNorm):
    eps: float

    def __init__(self, width: int, eps: float, offset: int, dtype_rule: DtypeRule) -> None:
        self.offset, self.dtype_rule = offset, dtype_rule
        super().__init__(width, eps)

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _rms_norm(
            hidden_states, self.normalized_shape, self.weight, self.eps, self.offset, self.dtype_rule
        )


def _rms_norm(
    x: Tensor, shape: tuple[int, ...], weight: Tensor, eps: float, offset: int, rule: DtypeRule
) -> Tensor:
    if isinstance(x, Proxy) or isinstance(weight, Proxy):
        return record_call(_rms_norm, x, shape, weight, eps, offset, rule)
    dtype = _output_dtype(rule, x.dtype, weight.dtype)
    output = normalize(formulas.RMSNorm, (shape, offset, dtype), x, weight, None, eps)
    return in_pytorch(_torch_rms_norm, x, weight, eps, offset, dtype) if output is None else output


class TransformersLayerNorm2d(torch.nn.LayerNorm):
    """Unlike `LayerNorm2d` it always gives channels-last, on which the layers after it may count."""

    def forward(self, features: Tensor) -> Tensor:
        rows = features.permute(0, 2, 3, 1)
        return layer_norm(rows, self.normalized_shape, self.weight, self.bias, self.eps).permute(0, 3, 1, 2)


def stand_in(module: torch.nn.Module) -> torch.nn.Module | None:
    """A module of ours that computes what this one does, if there is one."""
    parameters = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    recognise = {("weight",): _rms_norm_like, ("weight", "bias"): _layer_norm_like}.get(tuple(parameters))
    if recognise is None or not isinstance(eps, float) or module._modules or module._buffers:
        return None
    if parameters["weight"].ndim != 1 or len(inspect.signature(module.forward).parameters) != 1:  # as a gate
        return None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            return recognise(module, len(parameters["weight"]), eps)
    except Exception:  # its code is not ours; it may want another kind of input, or a GPU
        return None


def _layer_norm_like(module: torch.nn.Module, width: int, eps: float) -> torch.nn.Module | None:
    twin, rows = _twin(module, torch.float32), _values(eps, 2, 2, 3, width)
    expected = F.layer_norm(rows, [width], twin.get_parameter("weight"), twin.get_parameter("bias"), eps)
    if getattr(module, "data_format", None) == "channels_last":
        return LayerNorm(width, eps) if _agree(twin.forward(rows), expected) else None
    actual = twin.forward(rows.permute(0, 3, 1, 2).contiguous())
    if not _agree(actual, expected.permute(0, 3, 1, 2)):
        return None
    return (LayerNorm2d if actual.is_contiguous() else TransformersLayerNorm2d)(width, eps)


def _rms_norm_like(module: torch.nn.Module, width: int, eps: float) -> torch.nn.Module | None:
    twin, x = _twin(module, torch.float32), _values(eps, 2, 3, width)
    actual, weight = twin.forward(x), twin.get_parameter("weight")
    offsets = [n for n in (0, 1) if _agree(actual, _torch_rms_norm(x, weight, eps, n, torch.float32))]
    if not offsets:
        return None
    mixes = [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
    ]
    dtypes = [_twin(module, of_weight).forward(x.to(of_x)).dtype for of_x, of_weight in mixes]
    for rule in get_args(DtypeRule):
        if dtypes == [_output_dtype(rule, *mix) for mix in mixes]:
            return TransformersRMSNorm(width, eps, offsets[0], rule)
    return None


def _twin(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """With parameters that tell formulas apart, as ones and zeros do not."""
    twin = copy.copy(module)
    twin._parameters = {
        name: None if old is None else torch.nn.Parameter(_values(len(name), *old.shape).to(dtype))
        for name, old in module._parameters.items()
    }
    return twin


def _values(mean_square: float, *shape: int) -> Tensor:
    """An input about as large as eps shows where eps is added. The global generator is left alone."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return (noise + 1) * float((mean_square or 1) ** 0.5)


def _agree(actual: object, expected: Tensor) -> bool:
    return (
        isinstance(actual, Tensor)
        and actual.shape == expected.shape
        and torch.allclose(actual, expected, rtol=1e-4, atol=1e-4)
    )
