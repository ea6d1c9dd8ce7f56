"""Logs why a call planned or compiled again. Nothing here runs for a call that finds its kernels."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.signature import VECTOR_BYTES, Signature, TensorEntry

_log = logging.getLogger("minifuser")


def log_planning(signature: Signature, earlier: Iterable[Signature]) -> None:
    if _log.isEnabledFor(logging.INFO):
        if why := _nearest(_facts(signature), map(_facts, earlier)):
            _log.info("planning again for %s: %s", _shapes(signature), why)
        else:
            _log.info("planning for %s: the first call of this executor", _shapes(signature))


def log_kernels(
    signature: Signature, schedules: Sequence[Schedule], earlier: Iterable[Sequence[Schedule]]
) -> None:
    """`earlier` are the schedules that the same plan has kernels for."""
    if _log.isEnabledFor(logging.INFO):
        if why := _nearest(_fields(schedules), map(_fields, earlier)):
            _log.info("new kernels for %s, as its schedules differ: %s", _shapes(signature), why)
        else:
            _log.info("new kernels for %s: %s", _shapes(signature), "; ".join(map(str, schedules)))


def _nearest(new: Mapping[str, object], earlier: Iterator[Mapping[str, object]]) -> str:
    """How `new` differs from the most similar of `earlier`."""
    changes = [
        [f"{key} {old.get(key)} -> {now}" for key, now in new.items() if old.get(key) != now]
        for old in earlier
    ]
    fewest: list[str] = min(reversed(changes), key=len, default=[])
    return ", ".join(fewest)


def _facts(signature: Signature) -> dict[str, object]:
    entries, context = signature
    facts: dict[str, object] = {"overlapping written inputs": sorted(context.overlapping)}
    for position, entry in enumerate(entries):
        if len(entry) == len(TensorEntry._fields):
            x = TensorEntry(*entry)
            known = {"shape": list(x.shape), "strides": list(x.strides), "device": x.device}
            known |= {f"address mod {VECTOR_BYTES}": x.misalignment % VECTOR_BYTES, "negated": x.negated}
        else:
            known = {"value": entry[1]}
        facts |= {f"input {position} {name}": value for name, value in known.items()}
    return facts


def _fields(schedules: Sequence[Schedule]) -> dict[str, object]:
    return {
        f"segment {n} {key}": value for n, s in enumerate(schedules) for key, value in s.settings().items()
    }


def _shapes(signature: Signature) -> list[list[int]]:
    return [list(entry[0]) for entry in signature[0] if len(entry) == len(TensorEntry._fields)]
