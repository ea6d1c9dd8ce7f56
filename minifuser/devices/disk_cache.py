"""Compiled kernels and graphs on disk. An entry is a SHA-256 digest followed by the bytes that it digests;
anything else is a miss. Entries appear by renaming, so processes can share the directory without locks."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from minifuser.counters import counts

FORMAT = "2"
MAX_BYTES = 1 << 30
IMPORTED_AT = time.time()  # source that has changed since is not the source that runs
_DIGEST_BYTES = 32
# Entries, scripts, and the drafts of either that a killed process leaves. The directory may hold other files.
_OURS = re.compile(r"([0-9a-f]{64}\.(kernel|graph)|reproduce_[0-9a-f]{12}\.py)(\.\w+\.draft)?")

_unwritable: set[Path] = set()


def directory() -> Path:
    if chosen := os.environ.get("MINIFUSER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minifuser"


def cached(key: Sequence[str], build: Callable[[], bytes], counted: bool = True) -> bytes:
    """`build()`, or what it gave before for the same `key`."""
    path = _path(key, ".kernel")
    payload = _read(path)
    if payload is not None:
        counts.disk_hits += counted
        return payload
    payload = build()
    counts.compiles += counted
    _write(path, payload)
    return payload


def load_graph(key: Sequence[str]) -> bytes | None:
    """A graph's entry starts with its own name, so a whole one that was copied over another is a miss too."""
    path = _path(key, ".graph")
    name, found, payload = (_read(path) or b"").partition(b"\n")
    return payload if found and name == path.name.encode() else None


def store_graph(key: Sequence[str], payload: bytes) -> None:
    path = _path(key, ".graph")
    _write(path, path.name.encode() + b"\n" + payload)


def _path(key: Sequence[str], suffix: str) -> Path:
    return directory() / (hashlib.sha256("\0".join((FORMAT, *key)).encode()).hexdigest() + suffix)


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is code, so another user's is not trusted.
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid not in (0, os.getuid()):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return payload if hashlib.sha256(payload).digest() == digest else None


def _publish(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(".draft", path.name + ".", path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def _write(path: Path, payload: bytes) -> None:
    try:
        _publish(path, hashlib.sha256(payload).digest() + payload)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"minifuser cannot write its kernel cache ({error}), so each process compiles again. "
                "Set MINIFUSER_CACHE_DIR to a writable directory.",
                stacklevel=2,
            )
        return
    if path.name.startswith("0"):  # one write in 16: listing the directory is not free
        trim(MAX_BYTES)


def save_script(script: str) -> Path | None:
    """Named by its content, so a failure that repeats leaves one file. None if it cannot be written."""
    path = directory() / f"reproduce_{hashlib.sha256(script.encode()).hexdigest()[:12]}.py"
    try:
        _publish(path, script.encode())
    except OSError:
        return None
    return path


def _entries() -> dict[Path, os.stat_result]:
    found = {}
    for path in directory().glob("*"):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has just deleted it
                found[path] = path.stat()
    return found


def summary() -> str:
    sizes = [status.st_size for status in _entries().values()]
    return f"{directory()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of at most {MAX_BYTES >> 20} MiB"


def clear() -> int:
    """Deletes all entries, and returns their count."""
    entries = _entries()
    for path in entries:
        path.unlink(missing_ok=True)
    return len(entries)


def trim(limit: int) -> None:
    """Deletes the oldest entries, until the rest fit in `limit` bytes."""
    with contextlib.suppress(OSError):  # another process may be trimming too
        entries = _entries()
        total = sum(status.st_size for status in entries.values())
        for path, status in sorted(entries.items(), key=lambda entry: entry[1].st_mtime):
            if total <= limit:
                break
            path.unlink()
            total -= status.st_size
