"""The reductions that a graph can ask for, and the combiners that a kernel makes them with, one row each."""

import math
from typing import NamedTuple

import torch

from minifuser.ir.dtypes import Number
from minifuser.ir.table import Table


class Combiner(NamedTuple):
    """Its key names a struct of codegen/templates/accumulators.cuh."""

    label: str  # in the name of a kernel
    fields: tuple[str, ...] = ("value",)  # what a body may read of it; the first is a reduction's result
    words: int = 1  # its size, in words as wide as its widest member and of at least 4 bytes
    indexed: bool = False  # each term comes with its position, an int64
    commutes: bool = True  # a.merge(b) and b.merge(a) give the same bits
    costly: bool = False  # a scan's merges take longer than memory does


COMBINERS = Table(
    "COMBINERS",
    Sum=Combiner("sum"),
    PairSum=Combiner("sum"),
    ScaledSum=Combiner("sum"),
    Mean=Combiner("sum", ("value", "common()"), words=3),
    Product=Combiner("product"),
    Max=Combiner("max"),
    Min=Combiner("min"),
    ArgMax=Combiner("argmax", ("index",), words=2, indexed=True),
    ArgMin=Combiner("argmin", ("index",), words=2, indexed=True),
    Moments=Combiner("moments", ("count", "mean", "squares"), words=3, commutes=False),
    ExpSum=Combiner("expsum", ("peak", "total"), words=2),
    LogSum=Combiner("logsum", ("value()",), words=2, costly=True),
)


class Reduction(NamedTuple):
    """Its key names the function of torch that it means."""

    combiner: str
    of_nothing: float  # the result over no elements; in an integer type, an infinity is the type's limit
    selects: bool = False  # the result is one of its terms

    @property
    def gives_index(self) -> bool:
        return COMBINERS[self.combiner].indexed

    def identity(self, dtype: torch.dtype) -> Number:
        if dtype.is_floating_point:
            return self.of_nothing
        return int(min(max(self.of_nothing, torch.iinfo(dtype).min), torch.iinfo(dtype).max))


# The combiner of each scan, under the name of torch's function.
SCANS = Table("SCANS", cumsum="Sum", cumprod="Product", cummax="Max", cummin="Min", logcumsumexp="LogSum")

REDUCTIONS = Table(
    "REDUCTIONS",
    sum=Reduction("Sum", 0.0),
    mean=Reduction("Mean", math.nan),
    prod=Reduction("Product", 1.0),
    amax=Reduction("Max", -math.inf, selects=True),
    amin=Reduction("Min", math.inf, selects=True),
    argmax=Reduction("ArgMax", 0.0),
    argmin=Reduction("ArgMin", 0.0),
)
