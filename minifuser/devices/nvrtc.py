"""CUDA source to a cubin. It needs CuPy and NVRTC, but no GPU."""

import re
import struct
from functools import cache
from typing import Any, NamedTuple

from minifuser.devices import disk_cache
from minifuser.errors import CompileError, SetupError

# With contraction, `x * s - max(x * s)` is not 0 at the maximum, and a softmax of huge logits overflows.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=-v")

INSTALL_ADVICE = (
    "In minifuser's directory, run `pip install '.[cuda13]'`, or '.[cuda12]' if torch.version.cuda is 12, "
    "and keep only one cupy wheel installed."
)


class Cubin(NamedTuple):
    image: bytes
    registers: int
    spilled_bytes: int


@cache
def library() -> tuple[Any, str]:
    """CuPy's binding of NVRTC, and NVRTC's version."""
    try:
        from cupy.cuda import nvrtc

        return nvrtc, ".".join(map(str, nvrtc.getVersion()))
    except (ImportError, RuntimeError, OSError) as error:
        raise SetupError(
            f"minifuser compiles through CuPy and NVRTC, which did not load: {error}\n{INSTALL_ADVICE}"
        ) from error


def require_architecture(architecture: int) -> None:
    nvrtc, version = library()
    known = nvrtc.getSupportedArchs()
    if architecture < min(known):
        raise SetupError(
            f"NVRTC {version} has dropped this GPU, an sm_{architecture}. Install an older CUDA."
        )
    if architecture not in known:
        raise SetupError(
            f"NVRTC {version} is older than this GPU, and cannot compile for sm_{architecture}. Upgrade it: "
            f"install a build of torch for a newer CUDA, which brings its own NVRTC.\n{INSTALL_ADVICE}"
        )


def compile_cubin(source: str, architecture: int, counted: bool = True) -> Cubin:
    options = (*OPTIONS, f"--gpu-architecture=sm_{architecture}")

    def build() -> bytes:
        require_architecture(architecture)
        return _compile(source, options)

    payload = disk_cache.cached((source, *options, library()[1]), build, counted)
    return Cubin(payload[8:], *struct.unpack_from("<II", payload))


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    nvrtc, _ = library()
    if nvrtc.getVersion() >= (12, 9):  # a hit in NVRTC's own cache comes without the report of registers
        options = (*options, "--no-cache")
    program = nvrtc.createProgram(source, "minifuser.cu", [], [])
    try:
        nvrtc.compileProgram(program, list(options))
        log, image = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise CompileError(
            f"NVRTC refused a generated kernel:\n{nvrtc.getProgramLog(program)}\n{source}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)
    registers, spilled = (
        max(map(int, re.findall(pattern, log)), default=0)
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return struct.pack("<II", registers, spilled) + bytes(image) + b"\0"  # CuPy drops the last byte, a zero
