"""The GPU. All private torch and CuPy calls are in this file, each with a public fallback."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from minifuser.compiler.program import Entry
from minifuser.devices import nvrtc
from minifuser.devices.base import Device, Launch, parameter_buffer
from minifuser.errors import SetupError
from minifuser.scheduler.device import DeviceModel, model_for

_DEFAULT_SHARED_LIMIT = 48 * 1024
_OLDEST_ARCHITECTURE = 80

_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
# Compares type, dispatch keys, dtype, device, requires_grad, sizes and strides in C++. It is optional.
tensor_guards = getattr(_guards, "TensorGuards", None)
_empty = getattr(
    _guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


@cache
def device_model(index: int) -> DeviceModel:
    properties = torch.cuda.get_device_properties(index)
    architecture = properties.major * 10 + properties.minor
    if architecture < _OLDEST_ARCHITECTURE:
        raise SetupError(
            f"minifuser needs sm_{_OLDEST_ARCHITECTURE} or newer; {properties.name} is sm_{architecture}"
        )
    model = model_for(architecture, properties.multi_processor_count, properties.name)
    # Only cuda-bindings can ask how many clusters fit.
    return model if model.max_cluster == 1 or _has_bindings() else replace(model, max_cluster=1)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__()
        nvrtc.library()
        import cupy

        self.torch_device = torch.device("cuda", index)
        self.model = device_model(index)
        self.empty = _empty
        self._index = index
        self._cupy = cupy.cuda
        self._thread = threading.local()

    def compile(self, source: str, entries: Sequence[Entry]) -> bytes:
        return nvrtc.compile_cubin(source, self.model.architecture).image

    def load(self, image: bytes) -> Any:
        with torch.cuda.device(self._index):
            self._bind_context()
            return self._cupy.driver.moduleLoadData(image)

    def function(self, module: Any, entry: Entry) -> tuple[Any, int]:
        driver = self._cupy.driver
        with torch.cuda.device(self._index):
            self._bind_context()
            function = driver.moduleGetFunction(module, entry.name)
            if entry.shared_bytes > _DEFAULT_SHARED_LIMIT:
                driver.funcSetAttribute(
                    function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes
                )
            if entry.cluster == 1:
                per_sm = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                    function, entry.threads, entry.shared_bytes
                )
                return function, per_sm * self.model.sms
            # A cluster must fit one group of SMs, and the groups are uneven.
            status, clusters = _bindings().cuOccupancyMaxActiveClusters(
                function, _configuration(entry, entry.cluster)
            )
            _check(status)
            return function, clusters * entry.cluster

    def launcher(self, function: Any, entry: Entry, grid: int, reaches: Sequence[int]) -> Launch:
        driver = self._cupy.driver
        shape = (function, grid, 1, 1, entry.threads, 1, 1, entry.shared_bytes)
        if entry.cooperative:
            return lambda stream, parameters, _: driver.launchCooperativeKernel(*shape, stream, parameters)
        if self.model.architecture < 90 or not _has_bindings():
            return partial(driver.launchKernel, *shape)
        bindings, configurations = _bindings(), dict[int, Any]()
        launch, handle = bindings.cuLaunchKernelEx, bindings.CUfunction(function)

        def launch_early(stream: int, parameters: int, extra: int) -> None:
            if (configuration := configurations.get(stream)) is None:
                configurations.clear()
                configuration = configurations[stream] = _configuration(entry, grid, stream, early=True)
            if status := launch(configuration, handle, parameters, extra)[0]:
                _check(status)

        return launch_early

    def enter(self) -> tuple[Any, int, int] | None:
        index = self._index
        if _current_device() != index:
            return None
        try:
            buffer, address = self._thread.parameters
        except AttributeError:
            self._bind_context()
            buffer, address = self._thread.parameters = parameter_buffer()
        return buffer, address, _raw_stream(index)

    def on_device(self, run: Callable[..., list[torch.Tensor]], inputs: Any) -> list[torch.Tensor]:
        with torch.cuda.device(self._index):
            return run(inputs)

    def _bind_context(self) -> None:
        """A new thread, such as autograd's, has no CUDA context until the runtime API gives it one."""
        self._cupy.runtime.setDevice(self._index)


@cache
def _bindings() -> Any:
    """For the launch attributes that CuPy lacks."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SetupError(f"this kernel needs cuda-bindings: {error}\n{nvrtc.INSTALL_ADVICE}") from error
    return driver


@cache
def _has_bindings() -> bool:
    try:
        _bindings()
    except SetupError:
        return False
    return True


def _configuration(entry: Entry, grid: int, stream: int = 0, early: bool = False) -> Any:
    driver = _bindings()
    configuration = driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = grid, 1, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = entry.threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = entry.shared_bytes, driver.CUstream(stream)
    if early:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return configuration


def _check(status: Any) -> None:
    if status:
        raise RuntimeError(f"CUDA error: {status.name}")
