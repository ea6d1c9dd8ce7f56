"""The one struct that a kernel takes: its C++ fields, and how the host fills them."""

import struct
from collections.abc import Sequence

import torch

from minifuser.ir import dtypes
from minifuser.ir.sizes import Size
from minifuser.lowering.body import Body
from minifuser.scheduler.geometry import Geometry
from minifuser.scheduler.schedule import round_up
from minifuser.specialize.signature import Buffer

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "long long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
} | {dtype: dtypes.short_name(dtype) for dtype in dtypes.NARROW_FLOATS}

MAX_TABLE_CALLS = 128
MAX_TABLE_BYTES = 16384  # a launch copies all of them, used or not

_GEOMETRY_FIELDS = Geometry._fields[:-3]


class Parameters:
    """Pointers and scalars change with each call. The sizes after them are packed once for each shape."""

    def __init__(self, body: Body, wide_index: bool, has_scratch: bool) -> None:
        self.wide_index = wide_index
        self.has_scratch = has_scratch
        self.written = dict.fromkeys(store.buffer for store in body.stores)
        read = dict.fromkeys(load.buffer for load in body.having("load") if load.buffer not in self.written)
        self.buffers: dict[Buffer, str] = {buffer: f"in{n}" for n, buffer in enumerate(read)}
        self.buffers |= {buffer: f"out{n}" for n, buffer in enumerate(self.written)}
        self.scalars = {x.detail: x.dtype.is_floating_point for x in body.having("argument")}  # by position
        self.sizes: list[Size] = list(body.extents)
        self.divisors: list[Size] = []

    def pointer(self, buffer: Buffer) -> str:
        return f"p.{self.buffers[buffer]}"

    def scalar(self, position: object) -> str:
        return f"p.scalar{list(self.scalars).index(position)}"

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self.sizes:
            self.sizes.append(size)
        return "p." + self._size_names()[self.sizes.index(size) if size != self.sizes[2] else 2]

    def quotient(self, dividend: str, divisor: Size) -> str:
        if isinstance(divisor, int) or self.wide_index:
            return f"(({dividend}) / {self.size(divisor)})"
        if divisor not in self.divisors:
            self.divisors.append(divisor)
        return f"p.by{self.divisors.index(divisor)}.divide({dividend})"

    def _size_names(self) -> list[str]:
        return ["groups", "rows", "width", *(f"n{n}" for n in range(len(self.sizes) - 3))]

    def declarations(self) -> str:
        lines = [
            f"{'const ' * (buffer not in self.written)}{C_TYPES[buffer.dtype]}* {name};"
            for buffer, name in self.buffers.items()
        ]
        lines += ["char* scratch;"] * self.has_scratch
        lines += [
            f"{'double' if real else 'long long'} scalar{n};" for n, real in enumerate(self.scalars.values())
        ]
        lines.append(f"index_t {', '.join(_GEOMETRY_FIELDS)};")
        lines.append(f"index_t {', '.join(self._size_names())};")
        lines += [f"Divisor by{n};" for n in range(len(self.divisors))]
        return "\n".join(lines)

    def formats(self) -> tuple[str, str]:
        """For the whole struct, whose last item is the packed sizes; and for those."""
        count = len(_GEOMETRY_FIELDS) + len(self.sizes)
        tail = f"={count}{'q' if self.wide_index else 'i'}{2 * len(self.divisors)}I"
        scalars = "".join("d" if real else "q" for real in self.scalars.values())
        return f"={len(self.buffers) + self.has_scratch}Q{scalars}{struct.calcsize(tail)}s", tail

    def table_calls(self) -> int:
        """How many of these structs a table holds: a power of two, for its search."""
        fitting = MAX_TABLE_BYTES // struct_bytes(self.formats()[0])
        return min(MAX_TABLE_CALLS, 1 << fitting.bit_length() - 1)


def struct_bytes(packed: str) -> int:
    """With the padding that C++ adds."""
    return round_up(struct.calcsize(packed), 8)


def size_words(geometry: Geometry, sizes: Sequence[int], divisors: Sequence[int]) -> list[int]:
    words = [*geometry[: len(_GEOMETRY_FIELDS)], *sizes]
    for divisor in divisors:
        shift = (divisor - 1).bit_length()
        words += [(((1 << shift) - divisor) << 32) // divisor + 1, shift]
    return words
