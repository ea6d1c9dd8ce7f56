"""Runs a call like an earlier one, in a fraction of the time that building its signature takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from minifuser.devices.cuda import tensor_guards
from minifuser.runtime.inputs import InputRules, byte_reach
from minifuser.runtime.launch import Plan

# Gives None, having done nothing, unless the inputs and torch's dispatch keys are like those it was made for.
# It may refuse a call that it could have run, and holds no tensor.
Shortcut: TypeAlias = Callable[[Any], list[Tensor] | None]

_FEW_WRITTEN = 4  # up to here, comparing each with every other tensor is quicker than sorting


def is_intercepted() -> bool:
    """Whether torch must see each op, for a reason that no guard on tensors and dispatch keys notices.
    `is_compiling` would be true while any thread compiles; every tracer but Dynamo has a dispatch mode."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0


def refuse(_: Any) -> None:
    return None


def _apart(rules: InputRules) -> list[str]:
    """Conditions under which no written input shares memory with another."""
    if len(rules.written) > _FEW_WRITTEN:
        starts, spans = ("".join(f"{name}{n}, " for n in rules.tensors) for name in ("at", "span"))
        return [f"not rules.overlapping(({starts}), ({spans}))"]
    pairs = {(min(a, b), max(a, b)) for a in rules.written for b in rules.tensors if a != b}
    return [f"not -span{a} < at{a} - at{b} < span{b}" for a, b in sorted(pairs)]


def compile_shortcut(rules: InputRules) -> Callable[[Sequence[Any], Plan], Shortcut]:
    """Gives a function from example inputs, and the plan for them, to their shortcut."""
    if tensor_guards is None or not rules.tensors:
        return lambda _inputs, _plan: refuse
    count = len(rules.declared)
    scalars = sorted(set(range(count)).difference(rules.tensors))
    remembered = {f"low{n}": f"(at{n} & 15 if (at{n} := x{n}.data_ptr()) else None)" for n in rules.tensors}
    remembered |= {f"type{n}": f"type(x{n})" for n in scalars}
    remembered |= {f"value{n}": f"x{n}" for n in rules.by_value}
    conditions = [f"{expression} == {name}" for name, expression in remembered.items()]
    if rules.written:
        remembered |= {f"span{n}": f"byte_reach(x{n})" for n in rules.tensors}
        conditions += _apart(rules)
    names, tensors = ("".join(f"x{n}, " for n in positions) for positions in (range(count), rules.tensors))
    addresses = "".join(f"at{n}, " if x.op == "input" else "0, " for n, x in enumerate(rules.declared))
    namespace: dict[str, Any] = {"tensor_guards": tensor_guards, "byte_reach": byte_reach, "rules": rules}
    exec(
        f"""\
def shortcut_for(inputs, plan):
    {names}= inputs
    same_tensors = tensor_guards({tensors}dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    {"; ".join(f"{name} = {expression}" for name, expression in remembered.items())}
    def shortcut(inputs):
        if (type(inputs) is list or type(inputs) is tuple) and len(inputs) == {count}:
            {names}= inputs
            if same_tensors({tensors}) and {" and ".join(conditions)}:
                return plan(inputs, ({addresses}))
    return shortcut
""",
        namespace,
    )
    shortcut_for: Callable[[Sequence[Any], Plan], Shortcut] = namespace["shortcut_for"]
    return shortcut_for
