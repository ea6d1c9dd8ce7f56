"""`FusionDefinition`, which a script builds and runs."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from minifuser.devices.emulator import is_emulating
from minifuser.errors import GraphError
from minifuser.nvfuser import inputs as declarations
from minifuser.nvfuser import printing, validation
from minifuser.nvfuser.arguments import check_int, check_scalar, check_tensor, each
from minifuser.nvfuser.caches import Device, FusionExecutorCache, LRUCache
from minifuser.nvfuser.datatypes import DataType
from minifuser.nvfuser.dispatch import Operators, call_op
from minifuser.nvfuser.leaves import constant_of
from minifuser.nvfuser.missing import SCHEDULES, Missing, Unsupported
from minifuser.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from minifuser.nvfuser.record import Fusion, TensorView, Val

# Scripts often define the same fusion at every call, and planning it again would take milliseconds.
_SHARED = LRUCache(256)


class FusionDefinition:
    """Inside `with FusionDefinition() as fd:`, a script defines inputs, calls `fd.ops` and adds outputs."""

    # As in nvFuser, `fec` exists only from the first run on. A script may set it, and delete `_fusion`.
    fec: FusionExecutorCache
    sched = Missing("fd.sched", SCHEDULES)
    manual_execute = Missing("manual_execute", SCHEDULES)
    manual_validate = Missing("manual_validate", SCHEDULES)

    def __init__(self) -> None:
        self._fusion: Fusion | None = None
        self._last_inputs: str | None = None

    def __enter__(self) -> Self:
        vars(self).pop("fec", None)
        self._fusion = Fusion(call_op)
        return self

    def __exit__(self, *_: object) -> None:
        self.fusion.is_open = False

    def __repr__(self) -> str:
        """Python that defines `nvfuser_fusion(fd)`, which makes this definition again."""
        is_defined = hasattr(self, "fec") or self._fusion is not None
        return printing.definition_text(self.fusion if is_defined else Fusion(call_op))

    @property
    def fusion(self) -> Fusion:
        if hasattr(self, "fec"):
            return self.fec.fusion()
        if self._fusion is None:
            raise Unsupported("this definition is not built yet: use `with FusionDefinition() as fd:`")
        return self._fusion

    @property
    def ops(self) -> Operators:
        return Operators(self.fusion)

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """An input: `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, in which -1 is
        any size, or `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`."""
        return declarations.define_tensor(self.fusion, *args, **kwargs)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """An input like `tensor`. Without `static_sizes`, only the sizes that are 1 are fixed."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch: expected a torch tensor, got {type(tensor).__name__}")
        if not (tensor.is_cuda or (tensor.is_cpu and (not tensor.ndim or is_emulating()))):
            raise GraphError(
                f"from_pytorch: expected a CUDA tensor or a 0-d CPU tensor, got one on {tensor.device}. "
                "Other CPU tensors need `with mf.emulate():`"
            )
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=torch_dtype_to_nvfuser_dtype(tensor.dtype),
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and not tensor.ndim,
        )

    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Val:
        """A constant; or an input, if `value` is None or is itself the type."""
        return declarations.define_scalar(self.fusion, value, dtype)

    def define_vector(
        self, size: Any = None, dtype: DataType = DataType.Int, *, values: Any = None
    ) -> list[Val]:
        """A list of `size` scalar inputs, or of the sizes in `values`, which may also come first."""
        if values is None and not isinstance(size, list | tuple):
            count = check_int(self.fusion, size, "define_vector: size")
            return [self.define_scalar(None, dtype) for _ in range(count)]
        vector: list[Val] = each(check_scalar)(
            self.fusion, size if values is None else values, "define_vector"
        )
        if any((constant_of(x.value) or 0) < -1 for x in vector):
            raise GraphError("define_vector: expected sizes of at least -1")
        return vector

    def add_output(
        self, output: Val, alias_input: Val | None = None, *, stride_order: Sequence[int] | None = None
    ) -> None:
        """With `alias_input`, `output` is written into that input, and is not returned."""
        fusion = self.fusion
        fusion.require_open("add_output")
        if isinstance(output, Val) and not output.is_tensor():
            raise GraphError("add_output: expected a tensor, got a scalar: use fd.ops.full")
        check_tensor(fusion, output, "add_output: output")
        if alias_input is None:
            fusion.returned.append(
                output if stride_order is None else self.ops.stride_order(output, stride_order)
            )
            return
        if check_tensor(fusion, alias_input, "add_output: alias_input") not in fusion.declared:
            raise GraphError(f"add_output: alias_input: expected an input, got {alias_input.name}")
        if alias_input in fusion.updates:
            raise GraphError(f"add_output: alias_input: {alias_input.name} is already written")
        fusion.updates[alias_input] = output

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """The outputs, for tensors and numbers in the order of their definition."""
        if save_repro_inputs:
            self._last_inputs = printing.inputs_text(inputs)
        try:
            executor = self.fec
        except AttributeError:
            executor = None
        if executor is None:
            executor = self.fec = _SHARED.cache_compile(self.fusion)
        return executor.execute(inputs, device, _enable_options, _disable_options)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """`execute`, with an `AssertionError` unless the outputs are close to the references. By default,
        those come from running the definition op by op in torch."""
        if reference_outputs is None:
            reference_outputs = validation.expected_outputs(self.fusion, inputs)
        outputs = self.execute(inputs, device=device, **kwargs)
        validation.compare(self.fusion, outputs, reference_outputs)
        return outputs

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that makes this definition, and runs it on random inputs like `inputs`."""
        return printing.script_text(self.fusion) + ("" if inputs is None else printing.inputs_text(inputs))

    def last_repro_script(self) -> str:
        if self._last_inputs is None:
            raise AssertionError("last_repro_script: first call execute with save_repro_inputs=True")
        return printing.script_text(self.fusion) + self._last_inputs
