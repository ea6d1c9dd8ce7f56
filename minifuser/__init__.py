"""A fusion compiler for PyTorch. See docs/api.md."""

from minifuser import nn, ops
from minifuser.counters import stats
from minifuser.devices.emulator import emulate
from minifuser.errors import CompileError, FusionError, GraphError, InputError, SetupError
from minifuser.ir.fusion import Fusion, FusionGuard, makeConcreteTensor, makeScalar, makeSymbolicTensor
from minifuser.ir.value import Value
from minifuser.ops import *  # noqa: F403
from minifuser.options import Options, configure
from minifuser.runtime.executor_cache import FusionExecutorCache, FusionKernelRuntime
from minifuser.runtime.inputs import KernelArgumentHolder
from minifuser.tracing.dynamo.backend import backend
from minifuser.tracing.dynamo.report import explain
from minifuser.tracing.jit import jit

__all__ = [
    "CompileError",
    "Fusion",
    "FusionError",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionKernelRuntime",
    "GraphError",
    "InputError",
    "KernelArgumentHolder",
    "Options",
    "SetupError",
    "Value",
    "backend",
    "configure",
    "emulate",
    "explain",
    "jit",
    "makeConcreteTensor",
    "makeScalar",
    "makeSymbolicTensor",
    "nn",
    "stats",
]
__all__ += ops.__all__
