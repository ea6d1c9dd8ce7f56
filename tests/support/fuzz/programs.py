"""Draws a PyTorch program from a seed, writes it as a script, and shrinks one that fails."""

import functools
import itertools
import linecache
import re
from dataclasses import dataclass, replace

import torch

from tests.support.fuzz import statements as table
from tests.support.fuzz.comparison import MIN_DRAW, Inputs, Settings

HEADER = """\
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.fuzz.comparison import Settings, check, halve_and_add_
"""
INPUTS = ("x", "y", "w", "s", "cache", "pos", "mask", "one")
STATE = ("w", "s", "cache")  # what a module holds
LARGEST = 32

SEPARATE = [
    "x, y = new({n}, {m}{grad}), new({n}, {m}{grad})",
    "x, y = new({n}, {m}{grad}).clone(), new({n}, {m}{grad})",
    "x, y = new({m}, {n}{grad}).t(), new({n} + 3, {m}{grad})[3:]",
    "x, y = new({n} + 2, {m}{grad}).clone()[1:-1], new({n}, 2 * {m}{grad})[:, 1::2]",
]
ALIASED = [
    "x = y = new({n}, {m}{grad}).clone()",
    "both = new({n} + 2, {m}{grad}).clone(); x, y = both[:-2], both[2:]",
    "both = new({n} + 2, {m}{grad}).clone(); x, y = both[2:], both[1:-1]",
    "both = new(2 * {n}, {m}{grad}).clone(); x, y = both[:{n}], both[{n}:]",
    "both = new({n}, 2 * {m}{grad}).clone(); x, y = both[:, :{m}], both[:, {m}:]",
    "both = new(12, 12{grad}).clone(); x, y = both[:{n}, :{m}], both.t()[:{n}, :{m}]",
]
OTHER_INPUTS = {
    "w": "w = new({m}, {m}, scale=0.25{grad})",
    "s": "s = new({n}, {m})",
    "cache": "cache = new(2, {n}, {m})",
    "pos": "pos = new.indices(3, 1)",
    "mask": "mask = new({n}, {m}) > 0",
    "one": "one = new(1, scale=0, mean=1{grad})",
}

_scripts = itertools.count()


def names_in(text):
    return list(dict.fromkeys(re.findall(rf"(?<![.\w])(?:[vodp]\d+|{'|'.join(INPUTS)})\b", text)))


@dataclass(frozen=True)
class Statement:
    text: str
    checkpointed: bool = False

    @property
    def defines(self):
        assignment = re.match(r"[\w, ]+ = ", self.text)
        return names_in(assignment[0]) if assignment else []

    @property
    def reads(self):
        return [name for name in names_in(self.text) if name not in self.defines]


@dataclass(frozen=True)
class Call:
    n: int
    m: int
    pair: str  # makes x and y

    def lines(self, names, training):
        lines = [*self.pair.split("; "), *(line for name, line in OTHER_INPUTS.items() if name in names)]
        return [line.format(n=self.n, m=self.m, grad=", grad=True" * training) for line in lines]


@dataclass(frozen=True)
class Program:
    settings: Settings
    calls: tuple[Call, ...]
    statements: tuple[Statement, ...] = ()
    results: tuple[str, ...] = ()
    is_module: bool = False
    reentrant: bool = False  # of the checkpoints inside
    hides_draws: bool = False  # returns products with them instead

    def script(self):
        return f"{self.definitions()}\n\ncheck(globals(), {self.settings})\n"

    def definitions(self):
        body = self._body()
        used = [name for name in INPUTS if name in ("x", "y", *names_in("\n".join(body)))]
        if self.is_module:
            held = [f"{name} = self.{name}" for name in used if name in STATE]
            arguments = ", ".join(name for name in used if name not in STATE)
            forward = _block(f"def forward(self, {arguments}):", held + body)
            blocks = [_block("class program(torch.nn.Module):", forward)]
        else:
            blocks = [_block(f"def program({', '.join(used)}):", body)]
        for position, call in enumerate(self.calls):
            returned = f"return dict({', '.join(f'{name}={name}' for name in used)})"
            lines = [*call.lines(used, self.settings.training), returned]
            blocks.append(_block(f"def call_{position}(new):", lines))
        return "\n\n".join([HEADER, *("\n".join(block) + "\n" for block in blocks)])

    def load(self):
        """Dynamo remembers which sizes changed by a function's file name, so each load has its own."""
        source, file = self.definitions(), f"<program {next(_scripts)}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace = {"__name__": "fuzzed"}
        exec(compile(source, file, "exec"), namespace)
        return namespace

    def _body(self):
        draws = [name for each in self.statements for name in each.defines if name[0] == "d"]
        returned = {name: name for name in self.results}
        returned |= {name: f"one * {name}" if self.hides_draws else name for name in draws}
        lines, done = [], 0
        for checkpointed, group in itertools.groupby(self.statements, lambda each: each.checkpointed):
            group = list(group)
            done += len(group)
            texts = [each.text for each in group]
            defined = [name for each in group for name in each.defines]
            needed = {*returned, *(name for each in self.statements[done:] for name in each.reads)}
            if checkpointed and (outputs := ", ".join(name for name in defined if name in needed)):
                inputs = ", ".join(name for name in names_in("\n".join(texts)) if name not in defined)
                lines += _block(f"def block{done}({inputs}):", [*texts, f"return {outputs}"])
                lines.append(f"{outputs} = checkpoint(block{done}, {inputs}, use_reentrant={self.reentrant})")
            else:
                lines += texts
        return [*lines, f"return dict({', '.join(f'{name}={value}' for name, value in returned.items())})"]


def _block(head, lines):
    return [head, *("    " + line for line in lines)]


@functools.lru_cache(maxsize=256)
def _compiled(text):
    return compile(text, "<statement>", "exec")


def _try_in_eager(program):
    """The tensors by name, for each call; None if eager refuses, or if the oracle could not judge them."""
    found = []
    for call in program.calls:
        scope, versions = {"new": Inputs(torch.float64, torch.float64, "cpu")}, {}
        lines = [HEADER, *call.lines(INPUTS, program.settings.training)]
        try:
            for text in ["\n".join(lines), *(each.text for each in program.statements)]:
                exec(_compiled(text), scope)
                if draw := re.match(r"(d\d+) = ", text):
                    versions[draw[1]] = scope[draw[1]]._version
            tensors = {name: scope[name] for name in scope if names_in(name) == [name]}
            if tracked := [x.sum() for x in tensors.values() if x.requires_grad]:
                torch.autograd.backward(tracked)
        except (RuntimeError, IndexError, ValueError):
            return None
        for name, x in tensors.items():
            if not x.numel() or not x.detach().double().abs().max() <= LARGEST:
                return None
            if name[0] == "d" and (x.numel() < MIN_DRAW or x._version != versions[name]):
                return None
        found.append(tensors)
    return found


class _Writer:
    """Adds statements to a program, and keeps those that eager runs."""

    def __init__(self, chooser, program, inputs):
        self.chooser, self.program, self.values = chooser, program, list(inputs)
        self.runs = _try_in_eager(program)
        self.count = 0

    def add(self, template, checkpointed=False):
        operands = self._operands(template)
        if operands is None:
            return False
        fields = dict.fromkeys(re.findall(r"\{([vodp]\d?)\}", template))
        new = {field: f"{field[0]}{self.count + position}" for position, field in enumerate(fields)}
        added = [Statement(text, checkpointed) for text in template.format(**operands, **new).split("\n")]
        longer = replace(self.program, statements=(*self.program.statements, *added))
        if (runs := _try_in_eager(longer)) is None:
            return False
        self.program, self.runs = longer, runs
        self.count += len(new)
        self.values += [name for name in new.values() if name[0] != "p"]
        return True

    def repeat(self):
        """The template of an earlier expression again, perhaps with a view of it."""
        earlier = [each.text for each in self.program.statements if re.match(r"v\d+ = ", each.text)]
        expression = self.chooser.choice(earlier).split(" = ", 1)[1] if earlier else "x * y"
        return f"{{v}} = ({expression}){self.chooser.choice(['', '', '', *table.VIEW_SUFFIXES])}"

    def _operands(self, template):
        choice = self.chooser.choice
        candidates = choice([self.values, self.values[-3:]])
        if "{u}" in template:
            candidates = [x for x in self.values if not any(run[x].requires_grad for run in self.runs)]
        elif "{t}" in template:
            candidates = choice([candidates, [x for x in self.values if x in INPUTS]])
        if not candidates:
            return None
        first = choice(candidates)
        alike = [x for x in self.values if all(run[x].shape == run[first].shape for run in self.runs)]
        apart = [x for x in alike if all(_memory(run[x]) != _memory(run[first]) for run in self.runs)]
        if "{c}" in template and not apart:
            return None
        return {"a": first, "t": first, "u": first, "b": choice(alike), "c": choice(apart or alike)}


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


# Each theme's tables, with their weights. None repeats an earlier expression.
_COMMON = [(table.POINTWISE, 5), (table.VIEWS, 2), (table.SPLITS, 1), (table.LIBRARY, 2), (None, 1)]
THEMES = {
    "pure": [*_COMMON, (table.SPLITS, 1), (table.LAYOUTS, 1), (table.REPEATS, 2), (None, 1)],
    "updates": [*_COMMON, (table.UPDATES, 9), (table.OLD_VALUES, 4), (table.LAYOUTS, 0.5)],
    "aliases": [*_COMMON, (table.UPDATES, 8), (table.CROSS_READS, 3)],
    "draws": [*_COMMON, (table.DRAWS, 8), (table.UPDATES, 1)],
    "half": [*_COMMON, (table.ROUNDING, 9), (table.UPDATES, 1), (table.DRAWS, 0.5)],
    "linear": [(table.LINEAR, 1)],
}
_THEME_WEIGHTS = (4, 6, 3, 3, 3, 2)
_CHECKPOINTED = (table.POINTWISE, table.LIBRARY, table.DRAWS, table.LINEAR, table.DISCONTINUOUS)


def _draw_calls(chooser, theme):
    def pair():
        is_aliased = chooser.random() < {"aliases": 0.7, "updates": 0}.get(theme, 0.15)
        return SEPARATE[0] if theme == "linear" else chooser.choice(ALIASED if is_aliased else SEPARATE)

    first = Call(chooser.choice([5, 6, 8]), 8, pair())
    if theme == "aliases" and chooser.random() < 0.5:
        # With equal strides, only the aliasing tells the calls apart.
        pairs = [SEPARATE[1], chooser.choice([*ALIASED[:4], pair()])]
        return tuple(replace(first, pair=each) for each in pairs[:: chooser.choice([1, 1, -1])])
    if chooser.random() < 0.08:
        return first, replace(first, n=7), replace(first, n=9, m=chooser.choice([*7 * [8], 12]))
    return (first,) * chooser.choice([1, 2])


def draw_program(chooser):
    def chance(probability):
        return chooser.random() < probability

    (theme,) = chooser.choices(list(THEMES), _THEME_WEIGHTS)
    training = theme == "linear" or chance({"aliases": 0.25, "updates": 0.45}.get(theme, 0.75))
    is_random = theme in ("draws", "linear")
    checkpoints = training and theme not in ("aliases", "updates") and chance(0.6 if is_random else 0.25)
    around = chooser.choice([None, "reentrant", "reentrant", "non-reentrant"]) if checkpoints else None
    dtypes = [torch.float64] if theme == "linear" else [*9 * [torch.float64], torch.float32]
    calls = _draw_calls(chooser, theme)
    settings = Settings(
        front_end="jit" if chance(0.35) else "backend",
        dtype=chooser.choice([torch.bfloat16, torch.float16] if theme == "half" else dtypes),
        training=training,
        forwards=2 if chance(0.25) else 1,
        checkpoint=around,
        memory_budget=chooser.choice([0.0, 0.3, 0.5]) if training and chance(0.15 + 0.2 * is_random) else 1.0,
        reuse=chance(0.7),
        dynamic=chooser.choice([None, None, True]) if len({call.n for call in calls}) > 1 else None,
        linear=theme == "linear",
        emulated=chance(0.01),
    )
    program = Program(settings, calls, is_module=chance(0.25), reentrant=chance(0.3), hides_draws=chance(0.5))
    tables = [entry for entry in THEMES[theme] if not (around and entry[0] is table.UPDATES)]
    if settings.dtype == torch.float64 and theme != "linear":
        tables.append((table.DISCONTINUOUS, 1.5))
    inputs = ["x", "y"] if theme in ("linear", "aliases") else ["cache", "s", "x", "y"]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        writer = _Writer(chooser, program, inputs)
        length = chooser.randint(2, 7)
        while len(writer.program.statements) < length:
            (templates,) = chooser.choices(*zip(*tables, strict=True))
            inside = checkpoints and not around and templates in _CHECKPOINTED and chance(0.7)
            for _ in range(4):
                if writer.add(chooser.choice(templates) if templates else writer.repeat(), inside):
                    break
    statements = writer.program.statements
    read = {name for each in statements for name in each.reads}
    defined = [name for each in statements for name in each.defines if name[0] != "d"]
    results = [name for name in defined if chance(0.8 if name[0] == "o" else 0.15 if name in read else 0.9)]
    results += [name for name in ("x", "s") if name in read and chance(0.1)]
    return replace(writer.program, results=tuple(results or defined[-1:] or ["x"]))


def _without(program, position):
    """Without a statement, and those that need it. What it read is returned instead."""
    kept, lost, read = [], set(), []
    for index, statement in enumerate(program.statements):
        if index == position or lost.intersection(statement.reads):
            lost.update(statement.defines)
            read += [name for name in statement.reads if name[0] in "vo"]
        else:
            kept.append(statement)
    results = [name for name in dict.fromkeys([*program.results, *read]) if name not in lost]
    return replace(program, statements=tuple(kept), results=tuple(results or ["x"]))


def _simpler(program):
    for position in reversed(range(len(program.statements))):
        yield _without(program, position)
    for field in ("results", "calls"):
        items = getattr(program, field)
        for position in range(len(items) if len(items) > 1 else 0):
            yield replace(program, **{field: items[:position] + items[position + 1 :]})
    for field in ("forwards", "checkpoint", "memory_budget", "reuse", "dynamic", "emulated"):
        yield replace(program, settings=replace(program.settings, **{field: getattr(Settings, field)}))
    yield replace(program, is_module=False, hides_draws=False)
    yield replace(program, statements=tuple(Statement(each.text) for each in program.statements))


def shrink(program, fails):
    while smaller := next((x for x in _simpler(program) if x != program and fails(x)), None):
        program = smaller
    return program
