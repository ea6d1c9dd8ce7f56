"""Spares a process that compiles an optimizer the import of Inductor, which takes over a second."""

import functools
import logging

from torch import Tensor
from torch._dynamo.variables import optimizer


@functools.cache
def skip_unheard_hint() -> None:
    """Dynamo asks Inductor whether its CUDA graphs would copy each gradient, and only logs the answer."""
    is_static = optimizer._is_static_for_cudagraphs

    def is_static_if_logged(x: Tensor) -> bool:
        return not optimizer.perf_hint_log.isEnabledFor(logging.DEBUG) or is_static(x)

    optimizer._is_static_for_cudagraphs = is_static_if_logged
