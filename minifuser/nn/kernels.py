"""The executors of one formula at one rank and one set of dtypes. Each is built when it is first needed."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch

from minifuser import ops
from minifuser.ir.fusion import Fusion, FusionGuard, makeConcreteTensor, makeScalar, makeSymbolicTensor
from minifuser.ir.primitives import convert
from minifuser.ir.value import Value
from minifuser.nn.formulas import Formula
from minifuser.options import Options
from minifuser.runtime.executor import Executor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Kernels:
    def __init__(
        self,
        formula: Formula,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        options: Options,
    ) -> None:
        self.formula, self._options = formula, options
        self.has_weight = weight is not None
        self._rank = x.ndim
        self._dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        self._dtype, self._output_dtype = x.dtype, formula.output_dtype(x.dtype, x.device)
        self._backwards: dict[tuple[bool, ...], Executor] = {}

    @cached_property
    def infer(self) -> Executor:
        """From x, the parameters that are present, eps and the formula's further inputs, to the output."""
        fusion, _ = self._forward_graph()
        return Executor(fusion, self._options)

    @cached_property
    def forward(self) -> Executor:
        """As `infer`, with the statistics after the output."""
        fusion, statistics = self._forward_graph()
        for statistic in statistics:
            fusion.addOutput(statistic)
        return Executor(fusion, self._options)

    def backward(self, wanted: tuple[bool, ...]) -> Executor:
        """From dy, x, the weight if present and the statistics, to those `wanted` of the three gradients."""
        if wanted not in self._backwards:
            self._backwards[wanted] = Executor(self._backward_graph(wanted), self._options)
        return self._backwards[wanted]

    def _declare(self, fusion: Fusion, with_bias: bool) -> tuple[Value, Value | None, Value | None]:
        fusion.addInput(x := makeSymbolicTensor(self._rank, self._dtype))
        shape = self.formula.parameter_shape(x)
        weight, bias = (
            None if each is None else makeSymbolicTensor(len(shape), each) for each in self._dtypes[1:]
        )
        if weight is not None:
            fusion.addInput(weight)
        if bias is not None and with_bias:
            fusion.addInput(bias)
        elif bias is not None:  # no gradient depends on its values, so it need not be saved
            bias = ops.full(shape, 0, bias.dtype)
        return convert(x, torch.promote_types(self._dtype, self._output_dtype)), weight, bias

    def _forward_graph(self) -> tuple[Fusion, Sequence[Value]]:
        with FusionGuard(Fusion()) as fusion:
            x, weight, bias = self._declare(fusion, with_bias=True)
            fusion.addInput(eps := makeScalar())
            output, *statistics = self.formula.forward(fusion, x, weight, bias, eps)
        dims = range(self._rank)
        fusion.addOutput(
            convert(output, self._output_dtype), (0, *dims[2:], 1) if self.formula.channels_last else dims
        )
        return fusion, statistics

    def _backward_graph(self, wanted: tuple[bool, ...]) -> Fusion:
        saved = self._forward_graph()[1]
        with FusionGuard(Fusion()) as fusion:
            fusion.addInput(dy := makeSymbolicTensor(self._rank, self._output_dtype))
            x, weight, bias = self._declare(fusion, with_bias=False)
            statistics = [makeConcreteTensor([1 if n == 1 else -1 for n in s.shape], s.dtype) for s in saved]
            for statistic in statistics:
                fusion.addInput(statistic)
        gradients = self.formula.backward(dy, x, weight, bias, statistics)
        for gradient, dtype, is_wanted in zip(gradients, self._dtypes, wanted, strict=True):
            if is_wanted:
                assert gradient is not None and dtype is not None
                fusion.addOutput(convert(gradient, dtype))
        return fusion


_kernels: dict[Hashable, Kernels] = {}


def kernels_for(
    kind: type[Formula],
    settings: tuple[Any, ...],
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    options: Options,
) -> Kernels | None:
    if x.dtype not in _FLOATS or (formula := kind.for_input(x, *settings)) is None:
        return None
    device = "cuda" if x.is_cuda else "cpu"
    dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
    key = formula, x.ndim, *dtypes, device, torch.is_autocast_enabled(device), options
    return _kernels.get(key) or _kernels.setdefault(key, Kernels(formula, x, weight, bias, options))
