"""Drops the choice between a padding of zeros and a value that is zero there anyway, as a masked load is."""

import torch

from minifuser.ir.sizes import Size
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.indexing import variables
from minifuser.specialize.facts import Facts


def drop_zero_padding(body: Body, _: Facts) -> Body:
    """A vector is loaded whole if any of it is inside its mask, so along a vector the choice stays. Its axis
    is known only after all other passes."""
    vectorised = {*body.rows[-1:], *body.columns[-1:]}

    def change(_: Scalar, new: Scalar) -> Scalar:
        if new.op != "where" or new.operands[0].op != "inside":
            return new
        inside, later, earlier = new.operands
        (reached,) = inside.mask
        for value, padding, entry in ((later, earlier, reached), (earlier, later, -1 - reached)):
            is_needless = _is_zero(padding) and _is_zero_outside(value, entry) and value.axes == new.axes
            if is_needless and vectorised.isdisjoint(variables(entry)):
                return value
        return new

    return body.rewrite(change) if body.having("inside") else body


def _is_zero(x: Scalar) -> bool:
    return x.op == "constant" and repr(x.detail) in ("0", "0.0", "False")


def _is_zero_outside(x: Scalar, entry: Size) -> bool:
    if x.op == "load":
        return entry in x.mask and not x.operands and x.buffer.dtype != torch.float8_e8m0fnu
    terms = {"add": x.operands, "convert": x.operands, "where": x.operands[1:]}.get(x.op)
    return all(_is_zero_outside(term, entry) for term in terms) if terms else _is_zero(x)
