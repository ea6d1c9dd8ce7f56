"""Random programs, with several sets of inputs for each. `choose(options)` is the only source of choices.

A program is Python text over `ops`, which stands for `mf` or for the oracle, so a failure prints as code.
"""

import itertools
import math
import re
from dataclasses import dataclass, field

import torch

from minifuser.ir.dtypes import bits_dtype
from tests.support.fuzz import oracle

MAX_ELEMENTS = 1 << 16
MAX_RANK = 5
ATTEMPTS = 16  # to find a step that torch accepts on every run
SIZES = [2, 3, 4, 5, 7, 8, 8, 12, 13, 16, 24, 31, 32, 64, 67, 96, 128, 257, 1024, 4099, 16384, 1, 1, 0]
HAS_SHORT_RUN = [False, False, False, True]  # such as the channels of a group, in NHWC
DTYPES = [torch.float32] * 6 + [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64]

_PLACES = "({y} * 8).to(torch.int64) % {x}.shape[{d}]"
_PICKS = "(ops.iota({count}) * {k} + 3) % {x}.shape[{d}]"
_SLICES = "ops.index_select({y}, {d}, ops.iota({count}) % {y}.shape[{d}]).to({x}.dtype)"

# {x} and {y} are earlier values; {d} and {e} are dims of {x}, and {dims} and {others} are sets of them.
STEPS = {
    "binary": [
        "{x} + {y}",
        "{x} - {y} * 0.5",
        "{x} * {y}",
        "{x} / (ops.abs({y}) + 1.0)",
        "ops.maximum({x}, {y})",
        "ops.minimum({x}, {y})",
        "ops.where({x} > {y}, {x} * 2, {y})",
        "({x} > {y}).to(torch.int32)",
    ],
    "reduction": [
        "ops.sum({x}, {dims}, {keepdim})",
        "ops.sum({x} * {y}, {dims}, {keepdim})",
        "ops.mean({x}, {dims}, {keepdim})",
        "ops.amax({x}, {dims}, {keepdim})",
        "ops.amin({x}, {dims}, {keepdim})",
        "ops.sum({x}, {others}, {keepdim})",
        "ops.argmax({x}, {d}, {keepdim})",
        "ops.cumsum({x}, {d})",
        "ops.flip(ops.cumsum(ops.flip({x}, ({d},)), {d}), ({d},)) * {y}",
    ],
    "norm": [
        "normalize(ops, {x}, {dims})",
        "normalize(ops, {x}, {dims}) * {y}",
        "normalize_backward(ops, {y}, {x}, {dims})",
        "softmax(ops, {x}, {dims})",
        "ops.sum(normalize(ops, {x}, {dims}) * {y}, {others}, {keepdim})",
        "group_normalize(ops, {x}, {d}, {k})",
        "{x} - ops.sum({x}, {dims}, True) * 0.125",
        "{x} * ops.mean(ops.amax({x} * {y}, {dims}, True), ({e},), True)",
        "ops.sum(normalize(ops, {x}, (*{dims}, {e})) * {y}, {dims}, {keepdim})",
        "ops.sum({y} - ({x} - ops.mean({y}, {dims}, True)) * ops.sum({x}, {dims}, True), {dims}, True)",
    ],
    "view": [
        "ops.permute({x}, {order})",
        "ops.transpose({x}, {d}, {e})",
        "ops.flatten({x}, {d}, {e})",
        "ops.reshape({x}, (*{x}.shape[:{d}], {k}, {x}.shape[{d}] // {k}, *{x}.shape[{d} + 1 :]))",
        "ops.reshape({x}, {x}.shape[::-1])",
        "ops.unsqueeze({x}, {d})",
        "ops.expand(ops.unsqueeze({x}, {d}), (*{x}.shape[:{d}], {k}, *{x}.shape[{d} :]))",
        "ops.slice({x}, {d}, {start}, {end}, {step})",
        "ops.select({x}, {d}, {shift})",
        "ops.flip({x}, {dims})",
        "ops.roll({x}, {shift}, {d})",
    ],
    "unary": [
        "-{x}",
        "ops.tanh({x})",
        "ops.sigmoid({x})",
        "ops.erf({x})",
        "ops.exp(-ops.abs({x}))",
        "ops.log(ops.abs({x}) + 0.5)",
        "ops.sqrt({x} * {x} + 1)",
        "ops.floor({x} * 1.5)",
        "{x} * scale + {x}.shape[{d}]",
        "{x}.to({dtype})",
        "({x}.view(bits_dtype({x}.dtype)) + 1).view({x}.dtype)",
        "(ops.abs({x}) + 0.5).to(torch.float8_e8m0fnu).to(torch.float32)",
    ],
    "join": [
        "ops.cat([{x}, {y}], {d})",
        "ops.cat([normalize(ops, {x}, {dims}), ops.roll(softmax(ops, {y}, {dims}), {k}, {e})], {d})",
        "ops.cat([-ops.slice({x}, {d}, {k}, None), ops.slice({x}, {d}, None, {k}), {y}], {d})",
        "ops.pad({x}, (0, 0) * ({x}.ndim - 1 - {d}) + ({shift}, {k}))",
        "ops.slice_scatter({x}, ops.slice({y}, {d}, {start}, {end}, {step}) * 2, "
        "{d}, {start}, {end}, {step})",
        "ops.gather({x}, {d}, ({y} * 8).to(torch.int64) % {x}.shape[{d}])",
        "ops.gather({x}, {d}, ops.argmax({x}, {d}, True))",
        "ops.index_select({x}, {d}, (ops.iota({k} * 4) * 5 + 3) % {x}.shape[{d}])",
        "{x} + ops.iota({x}.shape[-1]) % 7",
    ],
    "scatter": [
        "ops.index_copy({x}, {d}, " + _PICKS + ", " + _SLICES + ")",
        "ops.index_copy({x}, {d}, " + _PICKS + ", -ops.index_select({x}, {d}, " + _PICKS + "))",
        "ops.index_add({x}, {d}, " + _PICKS + ", " + _SLICES + ")",
        "ops.scatter({x}, {d}, " + _PLACES + ", {y}.to({x}.dtype))",
        "ops.scatter({x}, {d}, ops.argmax({y}, {d}, True) % {x}.shape[{d}], "
        "ops.amax({y}, ({d},), True).to({x}.dtype))",
        "ops.scatter_add({x}, {d}, " + _PLACES + ", {y}.to({x}.dtype))",
    ],
}
FAMILIES = [*2 * ["binary", "reduction", "norm", "view", "binary", "view", "unary", "join"], "scatter"]


def _standardize(ops, x, dims):
    centered = x - ops.mean(x, dims, True)
    invstd = ops.rsqrt(ops.mean(centered * centered, dims, True) + 0.125)
    return centered * invstd, invstd


def normalize(ops, x, dims):
    return _standardize(ops, x, dims)[0]


def normalize_backward(ops, dy, x, dims):
    normalized, invstd = _standardize(ops, x, dims)
    dy = ops.expand(dy, x.shape)
    return (dy - ops.mean(dy, dims, True) - normalized * ops.mean(dy * normalized, dims, True)) * invstd


def group_normalize(ops, x, dim, groups):
    grouped = ops.reshape(x, (*x.shape[:dim], groups, x.shape[dim] // groups, *x.shape[dim + 1 :]))
    return ops.reshape(normalize(ops, grouped, tuple(range(dim + 1, grouped.ndim))), x.shape)


def softmax(ops, x, dims):
    weights = ops.exp(x - ops.amax(x, dims, True))
    return weights / ops.sum(weights, dims, True)


def evaluate(step, ops, values):
    composites = {fn.__name__: fn for fn in (normalize, normalize_backward, group_normalize, softmax)}
    return eval(step, {"torch": torch, "ops": ops, "bits_dtype": bits_dtype, **composites, **values})


@dataclass
class Layout:
    shape: list
    strides: list
    offset: int

    def view(self, storage):
        return storage.as_strided(self.shape, self.strides, self.offset)

    def storage(self, dtype, generator):
        """Few enough digits to be exact in bf16, so that ties are common and some arithmetic is exact."""
        span = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        steps = torch.randint(-127, 128, (self.offset + span + 9,), generator=generator)
        return (steps / 32).to(dtype)


@dataclass
class Run:
    layouts: list
    scale: float  # the scalar input
    seed: int
    shared: bool = False  # the first input is also passed as the second

    def storages(self, dtypes):
        generator = torch.Generator().manual_seed(self.seed)
        return [layout.storage(dtype, generator) for layout, dtype in zip(self.layouts, dtypes, strict=True)]

    def inputs(self, storages):
        tensors = [layout.view(storage) for layout, storage in zip(self.layouts, storages, strict=True)]
        return [tensors[0], tensors[0], *tensors[2:]] if self.shared else tensors


@dataclass
class Case:
    """The values are v0, v1, ...: the tensor inputs, then the steps."""

    dtypes: list
    runs: list
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    updates: dict = field(default_factory=dict)  # an input's position, to the value written there

    def values(self, ops, inputs, scale):
        values = {"scale": scale} | {f"v{position}": x for position, x in enumerate(inputs)}
        for position, step in enumerate(self.steps, len(inputs)):
            values[f"v{position}"] = evaluate(step, ops, values)
        return values

    def expected(self, run):
        return self.values(
            oracle, [oracle.exactly(x) for x in run.inputs(run.storages(self.dtypes))], run.scale
        )

    def __str__(self):
        lines = [f"v{position} = input({dtype})" for position, dtype in enumerate(self.dtypes)]
        lines += [f"v{position} = {step}" for position, step in enumerate(self.steps, len(self.dtypes))]
        return "\n".join([*lines, f"outputs {self.outputs}, updates {self.updates}", *map(str, self.runs)])


def draw_sizes(choose, rank):
    sizes = []
    for _ in range(rank):
        room = MAX_ELEMENTS // math.prod(max(size, 1) for size in sizes) // 2 ** (rank - len(sizes) - 1)
        sizes.append(choose([size for size in SIZES + sizes * 3 if size <= room]))
    return [sizes[dim] for dim in choose(list(itertools.permutations(range(rank))))]


def draw_layout(choose, shape, may_overlap, mostly_dense):
    order, gaps = list(reversed(range(len(shape)))), [0] * len(shape)
    kind = choose(
        ["dense"] * (20 if mostly_dense else 3) + ["permuted", "permuted", "padded", "strided", "broadcast"]
    )
    if kind != "dense":
        order = choose(list(itertools.permutations(order)))
    if kind == "padded":
        gaps = [choose([0, 1, 8]) for _ in shape]
    strides, stride = [0] * len(shape), 2 if kind == "strided" else 1
    for dim in order:
        strides[dim], stride = stride, stride * (max(shape[dim], 1) + gaps[dim])
    if kind == "broadcast" and shape and may_overlap:
        strides[choose(range(len(shape)))] = 0
    return Layout(shape, strides, choose([0, 0, 0, 0, 1, 2, 8]))


def draw_axes(choose, rank):
    """The dims of an input, each as one of the case's axes, or `None` for size 1."""
    axes = list(range(rank))
    kind = choose(["same", "same", "trailing", "broadcast", "permuted"])
    if kind == "trailing":
        return axes[choose(range(1, rank + 1)) :]
    if kind == "broadcast":
        return [choose([axis, None]) for axis in axes]
    return list(choose(list(itertools.permutations(axes)))) if kind == "permuted" else axes


def draw_step(choose, template, scope, row, x=None):
    """`row` holds the dims, from the end, that the case likes to reduce. Reductions over them, or over all
    the others, are the ones that can share a kernel."""
    names = [name for name in reversed(scope) if name != "scale" and scope[name].ndim]
    x = x or choose(names[:1] * len(names) + names)  # mostly the latest, so that graphs are deep
    dims = range(scope[x].ndim)
    subsets = [subset for n in dims for subset in itertools.combinations(dims, n + 1)]
    inner = tuple(dim for dim in dims if dim - len(dims) in row) or subsets[-1]
    outer = tuple(dim for dim in dims if dim not in inner) or inner
    options = {
        "x": [x],
        "y": [name for name in scope if name != "scale"],
        "d": dims[::-1],
        "e": dims,
        "dims": [inner, inner, inner, outer, choose(subsets)],
        "others": [outer, outer[-1:]],
        "order": list(itertools.permutations(dims))[::-1],
        "keepdim": [True, False],
        "k": [2, 1, 3, 4, 8],
        "count": [1, 3, 8, 9, 70],
        "shift": [0, 1, -1, -2, 8],
        "start": [1, None, 2, 8, -3],
        "end": [None, -1, 5, 16],
        "step": [1, 1, 2, 3],
        "dtype": DTYPES[-6:],
    }
    return template.format(
        **{key: choose(found) for key, found in options.items() if f"{{{key}}}" in template}
    )


def operands(step):
    return re.findall(r"\bv\d+", step)


def try_step(step, scopes):
    """The step's result on each run, or `None` if torch refuses one or it is too large."""
    try:
        # Sizes first, since broadcasting may ask for more memory than there is.
        for scope in scopes:
            shapes = [scope[name].shape for name in operands(step)]
            rank = max(map(len, shapes))
            padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
            if math.prod(max(*column, 1) for column in zip(*padded, strict=True)) > MAX_ELEMENTS:
                return None
        results = [evaluate(step, oracle, scope) for scope in scopes]
    except (RuntimeError, IndexError):
        return None
    return results if all(x.eager.numel() <= MAX_ELEMENTS and x.ndim <= MAX_RANK for x in results) else None


def draw_case(choose):
    short = choose(HAS_SHORT_RUN)
    rank = choose([3, 4] if short else [2, 3, 2, 3, 4, 1])
    axes = [list(range(rank))] + [draw_axes(choose, rank) for _ in range(choose([1, 2, 0]))]
    dtypes = [choose(DTYPES) for _ in axes]
    written = choose([[], [], [], [0], [len(axes) - 1], list(range(len(axes)))])
    case, sizes = Case(dtypes, []), draw_sizes(choose, rank)
    if short:
        sizes = [
            choose(each)
            for each in ([2, 3], [2, 9, 16, 40], [2, 3, 4, 8], [2, 3, 5, 8, 10, 12, 49, 77])[-rank:]
        ]
    for seed in range(choose([2, 3])):
        shapes = [[1 if axis is None else sizes[axis] for axis in dims] for dims in axes]
        layouts = [
            draw_layout(choose, shape, position not in written, short)
            for position, shape in enumerate(shapes)
        ]
        may_share = len(axes) > 1 and (shapes[0], dtypes[0]) == (shapes[1], dtypes[1]) and 1 not in written
        case.runs.append(
            Run(layouts, choose([0.5, -3.0, 0.0]), seed, may_share and choose([False, False, True]))
        )
        # Nearby sizes tempt the executor to reuse a kernel.
        sizes[choose(range(rank))] += choose([0, 1, 8])
        if choose([False, False, True]) or math.prod(max(size, 1) for size in sizes) > MAX_ELEMENTS:
            sizes = draw_sizes(choose, rank)

    scopes = [case.expected(run) for run in case.runs]
    row = choose([{-1}, {-1}, {-1}, {-2}, {-1, -2}, {-1, -3}, {-3}, {-1, -2, -4}])
    row = {-1, -3} if short else row

    def add_step(families, x=None):
        for attempt in range(ATTEMPTS):
            # Each template gets several tries, or the choosy ones are rare.
            if attempt % (ATTEMPTS // 2) == 0:
                template = choose(STEPS[choose(families)])
            step = draw_step(choose, template, scopes[0], row, x)
            if results := try_step(step, scopes):
                for scope, result in zip(scopes, results, strict=True):
                    scope[f"v{len(dtypes) + len(case.steps)}"] = result
                case.steps.append(step)
                return True
        return False

    for _ in range(choose([4, 6, 3, 8, 2, 12, 1])):
        add_step(FAMILIES)
    for position in written:  # a scatter into an input stores only at its indices
        if axes[position] and choose([False, False, True]) and add_step(["scatter"], f"v{position}"):
            case.updates[position] = f"v{len(dtypes) + len(case.steps) - 1}"

    names = [name for name in scopes[0] if name != "scale"]
    for position in written:
        fitting = [name for name in names[::-1] if try_step(f"ops.expand({name}, v{position}.shape)", scopes)]
        case.updates.setdefault(position, choose(fitting))
    used = {*case.updates.values(), *(name for step in case.steps for name in operands(step))}
    unused = [name for name in names[len(dtypes) :] if name not in used]
    case.outputs = list(dict.fromkeys([*unused, choose(names[::-1])]))
    return case
