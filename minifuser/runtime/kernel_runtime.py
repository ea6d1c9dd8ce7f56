"""`FusionKernelRuntime`: a program with one schedule, and so one kernel, for each segment."""

from minifuser.codegen.kernel import Kernel
from minifuser.compiler.pipeline import Program
from minifuser.errors import InputError
from minifuser.runtime.inputs import InputRules, KernelArgumentHolder
from minifuser.runtime.launch import Planner
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.signature import Entries


class FusionKernelRuntime:
    def __init__(
        self,
        program: Program,
        schedules: tuple[Schedule, ...],
        kernels: list[Kernel],
        planner: Planner,
        rules: InputRules,
    ) -> None:
        self._program = program
        self._schedules = schedules
        self._rules = rules
        self._recent: Entries | None = None  # the last that this runtime was found to serve
        self._code = "\n".join(kernel.source for kernel in kernels)
        self._planner = planner

    def getMaybeHeuristicsFor(self, args: KernelArgumentHolder) -> tuple[Schedule, ...] | None:
        """One schedule for each segment if a run on `args` would use this runtime, else None."""
        try:
            entries = args.entries
        except AttributeError:
            raise InputError(f"args: expected a KernelArgumentHolder, got {type(args).__name__}") from None
        if entries is not self._recent:
            if entries != self._recent and not self._serves(args):
                return None
            if not self._rules.needs_context:
                self._recent = entries
        return self._schedules

    def _serves(self, args: KernelArgumentHolder) -> bool:
        try:
            context = self._rules.context(args.inputs, args.entries)
        except (AttributeError, IndexError):  # too few inputs, or a number in the place of a tensor
            return False
        bindings = self._program.bind((args.entries, context))
        return bindings is not None and self._program.schedules(bindings) == self._schedules
