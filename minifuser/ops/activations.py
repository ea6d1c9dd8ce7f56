"""Activation functions and their gradients."""

import math

import torch

from minifuser.ir.primitives import convert
from minifuser.ir.value import Operand, Value
from minifuser.ops.checks import apply_for, check_choice, floating, promoted, scalar, tensor, widen
from minifuser.ops.pointwise import fma, maximum, reciprocal, where
from minifuser.ops.twins import differentiated_as

# (1 + tanh(u)) / 2 is sigmoid(2u), at half the cost. For GELU, 2u = x * (linear + cubic * x**2).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_LOG_PEAK_DENSITY = -0.5 * math.log(2 * math.pi)


def relu(x: Value) -> Value:
    x = tensor(x, "relu: x")
    result = maximum(x, 0)
    return differentiated_as(result, relu_backward(x, x)) if x.dtype.is_floating_point else result


def relu_backward(dy: Value, x: Value) -> Value:
    """`x` may be the input or the output."""
    return where(widen(tensor(x, "relu_backward: x")) <= 0, 0, dy)


def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    x = floating(x, "leaky_relu: x")
    return where(widen(x) > 0, x, x * scalar(negative_slope, "leaky_relu: negative_slope", x.dtype))


def leaky_relu_backward(dy: Value, x: Value, negative_slope: Operand = 0.01) -> Value:
    dtype, (dy, x) = promoted("leaky_relu_backward", dy=dy, x=x)
    slope = scalar(negative_slope, "leaky_relu_backward: negative_slope", x.dtype)
    return convert(where(x > 0, dy, dy * slope), dtype)


def _normal_cdf(x: Value, dtype: torch.dtype, approximate: str) -> Value:
    if approximate == "tanh":
        return apply_for(dtype, "sigmoid", x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR))
    return apply_for(dtype, "ndtr", x)


def gelu(x: Value, approximate: str = "none") -> Value:
    check_choice(approximate, ("none", "tanh"), "gelu: approximate")
    x = floating(x, "gelu: x")
    wide = widen(x)
    return convert(wide * _normal_cdf(wide, x.dtype, approximate), x.dtype)


def gelu_backward(dy: Value, x: Value, approximate: str = "none") -> Value:
    check_choice(approximate, ("none", "tanh"), "gelu_backward: approximate")
    dtype, (dy, x) = promoted("gelu_backward", dy=dy, x=x)
    cdf = _normal_cdf(x, dtype, approximate)
    if approximate == "tanh":
        density = fma(-cdf, cdf, cdf) * fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR)
    else:
        density = apply_for(dtype, "exp", fma(x * x, -0.5, _LOG_PEAK_DENSITY))
    return convert(dy * fma(x, density, cdf), dtype)


def silu(x: Value) -> Value:
    x = floating(x, "silu: x")
    wide = widen(x)
    return convert(wide * apply_for(x.dtype, "sigmoid", wide), x.dtype)


def silu_backward(dy: Value, x: Value) -> Value:
    dtype, (dy, x) = promoted("silu_backward", dy=dy, x=x)
    gate = apply_for(dtype, "sigmoid", x)
    return convert(dy * gate * fma(x, 1 - gate, 1), dtype)


def softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    x = floating(x, "softplus: x")
    wide = widen(x)
    beta = scalar(beta, "softplus: beta", wide.dtype)
    scaled = wide * beta
    is_linear = scaled > scalar(threshold, "softplus: threshold", wide.dtype)

    def joined(exponent: Value) -> Value:
        curve = apply_for(x.dtype, "log1p", apply_for(x.dtype, "exp", exponent))
        return where(is_linear, wide, curve * reciprocal(beta))

    return convert(differentiated_as(joined(scaled), joined(where(is_linear, 0, scaled))), x.dtype)


def softplus_backward(dy: Value, x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    dtype, (dy, x) = promoted("softplus_backward", dy=dy, x=x)
    scaled = x * scalar(beta, "softplus_backward: beta", x.dtype)
    is_linear = scaled > scalar(threshold, "softplus_backward: threshold", x.dtype)
    return convert(where(is_linear, dy, dy * apply_for(dtype, "sigmoid", scaled)), dtype)


def sigmoid_backward(dy: Value, output: Value) -> Value:
    dtype, (dy, output) = promoted("sigmoid_backward", dy=dy, output=output)
    return convert(dy * (1 - output) * output, dtype)


def tanh_backward(dy: Value, output: Value) -> Value:
    dtype, (dy, output) = promoted("tanh_backward", dy=dy, output=output)
    return convert(dy * fma(-output, output, 1), dtype)
