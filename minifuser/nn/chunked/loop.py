"""The walk over the tokens. Matrix products take a chunk at a time, since they need many rows to be fast, and
the function takes a piece of that, since it may make several tensors as large as its logits."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minifuser.errors import InputError
from minifuser.nn.chunked.function import Step, TokenFunction, Upstream, under_autocast
from minifuser.nn.chunked.projection import Projection, accumulate, product_dtype

# What each tensor is. An input and its weight, and perhaps a bias, follow each other.
INPUT, WEIGHT, BIAS, PER_TOKEN, SHARED = "xwbts"

MAX_CHUNK_BYTES = 1 << 30  # of logits, give or take a piece: 4096 tokens of 128,256 classes in half precision
MIN_CHUNKS = 4  # so that a small batch saves memory too
MIN_CHUNK_TOKENS = 1024  # with fewer, the weight's gradient takes longer to move than to multiply
MIN_PIECE_ELEMENTS = 1 << 22  # with fewer, launches take longer than kernels
MAX_PIECE_ELEMENTS = 1 << 25


def argument_spans(roles: str) -> list[slice]:
    """The tensors that make each argument of the function."""
    return [slice(*found.span()) for found in re.finditer(f"{INPUT}{WEIGHT}{BIAS}?|.", roles)]


def count_classes(tensors: Sequence[Tensor], roles: str) -> int:
    return max(1, sum(int(x.shape[0]) for x, role in zip(tensors, roles, strict=True) if role == WEIGHT))


def count_piece_tokens(tensors: Sequence[Tensor], roles: str, chunk_size: int | None) -> Any:
    """The most that the function is given at once. A power of two suits cuBLAS's tiles."""
    classes = count_classes(tensors, roles)
    tokens = min(max(MIN_CHUNK_TOKENS, MIN_PIECE_ELEMENTS // classes), max(1, MAX_PIECE_ELEMENTS // classes))
    tokens = 1 << (tokens.bit_length() - 1)
    return torch.sym_min(tensors[0].shape[0], min(tokens, int(chunk_size or tokens)))


def whole_arguments(tensors: Sequence[Tensor], roles: str) -> list[Tensor]:
    groups = (tensors[span] for span in argument_spans(roles))
    return [F.linear(*group) if len(group) > 1 else group[0] for group in groups]


@dataclass(frozen=True)
class Loop:
    function: TokenFunction
    roles: str
    chunk_size: int | None
    autocast: torch.dtype | None

    def run(self, tensors: Sequence[Tensor], wanted: Sequence[bool], upstream: Upstream | None) -> Step:
        """The results for all tokens, and with an `upstream`, the `wanted` gradients that it reaches. Those
        of per-token tensors have their dtypes, and the others are sums, in fp32 at least."""
        with under_autocast(tensors[0].device, None):
            return _Walk(self, [x.detach() for x in tensors], wanted, upstream).finish()

    def logits_dtype(self, tensors: Sequence[Tensor]) -> torch.dtype:
        return product_dtype(tensors[self.roles.index(INPUT)], self.autocast)

    def count_chunk_tokens(self, tensors: Sequence[Tensor], piece: int) -> int:
        tokens = max(1, tensors[0].shape[0])
        if self.chunk_size:
            return min(tokens, self.chunk_size)
        token_bytes = count_classes(tensors, self.roles) * self.logits_dtype(tensors).itemsize
        most = min(max(tokens / MIN_CHUNKS, MIN_CHUNK_TOKENS), MAX_CHUNK_BYTES / token_bytes)
        even = tokens / math.ceil(tokens / most)
        return min(tokens, piece * math.ceil(even / piece))


class _Walk:
    def __init__(
        self, loop: Loop, tensors: Sequence[Tensor], wanted: Sequence[bool], upstream: Upstream | None
    ) -> None:
        self.loop, self.tensors, self.upstream = loop, tensors, upstream
        self.spans = argument_spans(loop.roles)
        self.roles = [loop.roles[span.start] for span in self.spans]  # of the function's arguments
        self.wanted = [any(wanted[span]) for span in self.spans]
        piece = max(1, count_piece_tokens(tensors, loop.roles, loop.chunk_size))
        self.tokens, self.chunk = tensors[0].shape[0], loop.count_chunk_tokens(tensors, piece)
        self.is_fused = loop.function.is_fused(tensors, self.wanted)
        self.piece = self.chunk if self.is_fused else piece
        self.projections = {
            position: Projection(tensors[span], wanted[span], self.chunk, loop.autocast)
            for position, span in enumerate(self.spans)
            if self.roles[position] == INPUT
        }
        self.results: list[Tensor] = []
        self.gradients: list[Tensor | None] = [None] * len(tensors)

    def finish(self) -> Step:
        watched = [x for x in self.tensors if not x.is_inference()]
        versions = [x._version for x in watched]
        for start in range(0, max(1, self.tokens), self.chunk):  # with no tokens, it still finds the results
            self._take_chunk(slice(start, min(start + self.chunk, self.tokens)))
        if versions != [x._version for x in watched]:
            raise InputError("map_logits: the function writes to an argument other than its logits")
        for position, projection in self.projections.items():
            self.gradients[self.spans[position]] = projection.gradients
        return self.results, self.gradients

    def _take_chunk(self, tokens: slice) -> None:
        logits = {position: each.logits(tokens) for position, each in self.projections.items()}
        reached: set[int] = set()
        for offset in range(0, max(1, tokens.stop - tokens.start), self.piece):
            start = tokens.start + offset
            piece = slice(start, min(start + self.piece, tokens.stop))
            reached |= self._take_piece(
                piece, {n: x[offset : offset + self.piece] for n, x in logits.items()}
            )
        for position in sorted(reached):
            self.projections[position].backpropagate(tokens)

    def _take_piece(self, tokens: slice, logits: dict[int, Tensor]) -> set[int]:
        """Overwrites the logits with their gradients, and gives the positions of those that have one."""
        firsts = [self.tensors[span.start] for span in self.spans]
        arguments = [
            x[tokens] if role == PER_TOKEN else x for x, role in zip(firsts, self.roles, strict=True)
        ]
        for position, x in logits.items():
            arguments[position] = x if self.is_fused else x.contiguous()  # their rows may be padded
        upstream = self.upstream and [
            dy[tokens] if dy is not None and dy.ndim else dy for dy in self.upstream
        ]
        results, gradients = self.loop.function.step(arguments, self.wanted, upstream, self.loop.autocast)
        self._keep_results(results, tokens)
        for position, (x, span, gradient) in enumerate(zip(firsts, self.spans, gradients, strict=True)):
            total = self.gradients[span.start]
            if gradient is None:
                if upstream and position in logits and self.wanted[position]:
                    logits[position].zero_()  # another piece of this chunk may have one
            elif position in logits:
                logits[position].copy_(gradient)  # nothing, if a kernel has written it there
            elif self.roles[position] == SHARED:
                self.gradients[span.start] = accumulate(total, gradient)
            else:
                total = self.gradients[span.start] = x.new_zeros(x.shape) if total is None else total
                total[tokens] = gradient
        return {position for position in logits if gradients[position] is not None}

    def _keep_results(self, results: Sequence[Tensor], tokens: slice) -> None:
        self.results = self.results or [y.new_empty(self.tokens, *y.shape[1:]) for y in results]
        expected, found = ([(y.dtype, *y.shape[1:]) for y in each] for each in (self.results, results))
        if expected != found:
            raise InputError(f"map_logits: a token's results were {expected} at first, and later {found}")
        for whole, y in zip(self.results, results, strict=True):
            whole[tokens] = y
