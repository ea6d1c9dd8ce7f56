"""Checks an installation, and names the fix for whatever is missing."""

import os
import platform
import shutil
import tempfile
from importlib import metadata

import torch

import minifuser as mf
from minifuser import demo
from minifuser.devices import cuda, disk_cache, emulator, nvrtc
from minifuser.diagnostics import drawing


def run() -> bool:
    """Prints a line for each check, and returns whether all that this machine needs passed."""
    has_gpu = torch.cuda.is_available()
    checks = [
        ("versions", _versions, True),
        ("GPU", _gpus, has_gpu),
        ("CuPy, NVRTC", _nvrtc, has_gpu),
        ("cuda-bindings", _bindings, False),
        ("emulator", lambda: emulator._compiler()[1].partition("\n")[0], not has_gpu),
        ("Graphviz", _graphviz, False),
        ("cache", _cache, True),
        ("self-test", _self_test, True),
    ]
    healthy = True
    for name, check, needed in checks:
        try:
            status, text = "ok", check()
        except Exception as error:  # a broken installation can raise anything
            status, text = "FAILED" if needed else "absent", str(error) or repr(error)
            healthy &= not needed
        print(f"{status:<8}{name:<15}" + text.replace("\n", "\n" + " " * 23), flush=True)
    return healthy


def _installed(*prefixes: str) -> list[str]:
    found = (each for each in metadata.distributions() if (each.name or "").startswith(prefixes))
    return sorted({f"{each.name.replace('_', '-')} {each.version}" for each in found})


def _versions() -> str:
    ours = _installed("minifuser") or ["minifuser (not installed)"]
    return f"{ours[0]}, torch {torch.__version__}, Python {platform.python_version()}"


def _gpus() -> str:
    if not torch.cuda.is_available():
        fix = (
            "Check the driver with `nvidia-smi`." if torch.version.cuda else "Install a CUDA build of torch."
        )
        raise mf.SetupError(f"torch sees no GPU, so kernels run only in the emulator. {fix}")
    models = map(cuda.device_model, range(torch.cuda.device_count()))
    return "\n".join(f"{model.name}, sm_{model.architecture}, {model.sms} SMs" for model in models)


def _nvrtc() -> str:
    wheels = _installed("cupy")
    version = nvrtc.library()[1]
    if len(wheels) > 1:
        raise mf.SetupError(f"{' and '.join(wheels)} overwrite each other.\n{nvrtc.INSTALL_ADVICE}")
    if torch.cuda.is_available():
        import cupy

        for index in range(torch.cuda.device_count()):
            nvrtc.require_architecture(cuda.device_model(index).architecture)
        driver = cupy.cuda.runtime.driverGetVersion() // 1000
        if int(version.partition(".")[0]) > driver:
            raise mf.SetupError(
                f"NVRTC {version} is too new for a CUDA {driver} driver.\n{nvrtc.INSTALL_ADVICE}"
            )
    return ", ".join([*wheels, f"NVRTC {version}"])


def _bindings() -> str:
    try:
        from cuda import bindings
    except ImportError as error:
        raise mf.SetupError(
            f"{error}\nWithout it, kernels use no clusters and are not launched early, which is slower.\n"
            f"{nvrtc.INSTALL_ADVICE}"
        ) from error
    return str(getattr(bindings, "__version__", "installed"))


def _graphviz() -> str:
    if (program := shutil.which("dot")) is None:
        raise mf.SetupError(f"only pictures need it. {drawing.INSTALL_ADVICE}")
    return program


def _cache() -> str:
    try:
        os.makedirs(disk_cache.directory(), mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=disk_cache.directory()).close()
    except OSError as error:
        raise mf.SetupError(f"{error}\nSet MINIFUSER_CACHE_DIR to a writable directory.") from error
    return disk_cache.summary()


def _self_test() -> str:
    x = torch.randn(64, 256, device="cuda" if torch.cuda.is_available() else "cpu")
    executor = mf.FusionExecutorCache(demo.forward_fusion(x.ndim))
    with mf.emulate():
        output = executor.runFusionWithInputs([x])[0]
    expected = torch.nn.functional.layer_norm(x.double(), x.shape[-1:], eps=demo.EPS)
    torch.testing.assert_close(output.double(), expected, rtol=demo.TOLERANCE, atol=demo.TOLERANCE)
    return f"a layer norm agrees with torch {'on the GPU' if x.is_cuda else 'in the emulator'}"
