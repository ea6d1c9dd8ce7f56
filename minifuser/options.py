"""The settings that reach every executor, and the process's default."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

from minifuser.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    """A field needs a default, which also serves the pickles that lack it."""

    strict: bool = False  # work that would run in PyTorch is an error, unless it is left there by design
    cuda_graphs: bool = False  # traced graphs are captured and replayed
    autotune: bool = False  # schedules are picked by timing them
    batch_invariant: bool = False  # a row's bits depend on nothing but that row
    cpp_node: bool = False  # small training steps go through an autograd node in C++, built on first use

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), bool):
                raise InputError(f"{field.name}: expected True or False, got {value!r}")


# A mapping changes the fields that it names, and leaves the others at the process's default.
OptionsLike: TypeAlias = Options | Mapping[str, Any] | None


@dataclass(slots=True)
class _Default:
    options: Options


default = _Default(Options())


def configure(**fields: Any) -> None:
    """Sets these fields of the process's default, which holds wherever no options are passed."""
    default.options = resolve(fields)


def resolve(given: OptionsLike) -> Options:
    if given is None or isinstance(given, Options):
        return given or default.options
    if not isinstance(given, Mapping):
        raise InputError(f"options: expected mf.Options or a dict of its fields, got {type(given).__name__}")
    names = [field.name for field in fields(Options)]
    if unknown := [key for key in given if key not in names]:
        raise InputError(f"options: expected only {_listed(names)}, got {_listed(unknown)}")
    return replace(default.options, **given)


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(map(repr, names)))
