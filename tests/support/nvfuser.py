"""Definitions from example inputs, and two ways to run them."""

import torch

from minifuser.nvfuser import FusionDefinition, validation
from minifuser.nvfuser.pytorch_utils import python_scalar_to_nvfuser_dtype
from tests.support import flatten, to_device


def define(fn, inputs):
    """`fn` gets the definition, then a handle for each tensor or number, and returns the outputs."""
    with FusionDefinition() as fd:
        handles = [
            fd.from_pytorch(x)
            if isinstance(x, torch.Tensor)
            else fd.define_scalar(python_scalar_to_nvfuser_dtype(x))
            for x in inputs
        ]
        for output in flatten(fn(fd, *handles)):
            fd.add_output(output)
    return fd


def printed(fd):
    """The definition that `repr(fd)` makes."""
    names = {}
    exec(fd.repro_script_for(), names)
    assert repr(names["fd"]).count("\n") == repr(fd).count("\n")
    return names["fd"]


def evaluated(fn, *inputs):
    """The outputs on the CPU, from the printed definition and with no kernel, which suits sweeps."""
    inputs = [to_device(x) for x in inputs]
    return [x.cpu() for x in validation.expected_outputs(printed(define(fn, inputs)).fusion, inputs)]


def executed(fn, *inputs):
    inputs = [to_device(x) for x in inputs]
    return [x.cpu() for x in define(fn, inputs).execute(inputs)]


def assert_close(outputs, expected, **tolerances):
    torch.testing.assert_close(list(outputs), flatten(expected), equal_nan=True, **tolerances)
