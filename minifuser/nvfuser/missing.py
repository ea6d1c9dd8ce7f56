"""The parts of nvFuser that minifuser lacks. Their names can be imported, and a use of one says so."""

from typing import NoReturn

from minifuser.errors import FusionError

COMPLEX = "complex types"
FP4 = "fp4 types and block quantisation"
SCHEDULES = "manual schedules"
MULTI_DEVICE = "multi-device fusions"
FUSION_IR = "access to nvFuser's IR"
PROFILER = "nvFuser's profiler (use torch.profiler)"


class Unsupported(FusionError, NotImplementedError):
    """A script needs a part of nvFuser that minifuser lacks."""


def refuse(name: str, feature: str) -> NoReturn:
    raise Unsupported(f"{name}: minifuser does not support {feature}")


class Missing:
    """In the place of a function, a class or a module."""

    def __init__(self, name: str, feature: str) -> None:
        self._name, self._feature = name, feature

    def __call__(self, *_: object, **__: object) -> NoReturn:
        refuse(self._name, self._feature)

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        refuse(f"{self._name}.{attribute}", self._feature)


def stand_ins(names_by_feature: dict[str, str]) -> dict[str, Missing]:
    return {
        name: Missing(name, feature) for feature, names in names_by_feature.items() for name in names.split()
    }


def look_up(table: dict[str, Missing], name: str, owner: str) -> Missing:
    """The body of a `__getattr__`."""
    if name not in table:
        raise AttributeError(f"{owner} has no attribute {name!r}")
    return table[name]
