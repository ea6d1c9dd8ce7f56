"""Notes what a block of code does to tensors and generators, so that it can be undone."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from minifuser.errors import InputError


class Journal(TorchDispatchMode):
    """Copies each storage that is older than the journal before its first write. `undo` puts it back."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo
        self._has_history: dict[int, bool] = {}  # by id; `undo` keeps those tensors alive
        self._new: set[StorageWeakRef] = set()
        self._copied: set[StorageWeakRef] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would not compile under it."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, Tensor):
                self.watch(argument)
            elif isinstance(argument, torch.Generator):
                self._undo.callback(argument.set_state, argument.get_state())
        for tensor in _tensors(_written(func, args, kwargs)):
            self._before_write(tensor)
        read = set(map(StorageWeakRef, _storages((args, kwargs))))
        result = func(*args, **kwargs)
        self._new.update(set(map(StorageWeakRef, _storages(result))) - read)
        return result

    def watch(self, tensor: Tensor) -> None:
        """Notes all about it but its values."""
        if id(tensor) in self._has_history:
            return
        if torch.nn.parameter.is_lazy(tensor):
            self._has_history[id(tensor)] = False
            self._undo.callback(_make_lazy, tensor, type(tensor), tensor.data)
        elif not self._is_new(tensor):
            base = tensor._base
            self._has_history[id(tensor)] = base is None and not tensor.is_leaf
            if base is None or (
                tensor.requires_grad and not base.requires_grad
            ):  # other views follow their base
                self._note_autograd(tensor)
            self._note_place(tensor)  # undone first, since a gradient must fit its tensor
            if base is not None:
                self.watch(base)

    def _is_new(self, tensor: Tensor) -> bool:
        storages = set(map(StorageWeakRef, _storages(tensor)))
        return bool(storages) and storages <= self._new

    def _note_place(self, tensor: Tensor) -> None:
        data, place = tensor.detach(), _place(tensor)
        version = None if tensor.is_inference() else tensor._version

        @self._undo.callback
        def restore() -> None:
            if _place(tensor) != place:
                tensor.data = data
            # A write that no op made, as by an extension's kernel, stays, and autograd must know of it.
            if version is not None and not self._copied.isdisjoint(map(StorageWeakRef, _storages(tensor))):
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    def _note_autograd(self, tensor: Tensor) -> None:
        was_leaf, requires_grad, grad = tensor.is_leaf, tensor.requires_grad, _grad(tensor)

        @self._undo.callback
        def restore() -> None:
            if was_leaf and not tensor.is_leaf:
                tensor.detach_()
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if _grad(tensor) is not grad:
                tensor.grad = grad

        if grad is not None:
            self.watch(grad)

    def _before_write(self, tensor: Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base
        if torch.is_grad_enabled() and self._has_history.get(id(base)):
            raise InputError(
                "explain: the function updates a tensor in place whose autograd history began outside it, "
                "which cannot be undone. Pass that tensor as an argument, or detach it."
            )
        if tensor.layout != torch.strided:
            self._undo.callback(setattr, tensor, "data", tensor.detach().clone())
        for storage in _storages(tensor):
            if (key := StorageWeakRef(storage)) not in self._new and key not in self._copied:
                self._copied.add(key)
                if storage.device.type != "meta":  # the copy is on the host, since the GPU may be full
                    saved = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                    self._undo.callback(_refill, storage, saved)


def _refill(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _make_lazy(tensor: Tensor, kind: type[Tensor], data: Tensor) -> None:
    tensor.grad, tensor.data, tensor.__class__ = None, data, kind


def _grad(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _place(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    storages = list(map(StorageWeakRef, _storages(tensor)))
    return storages, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    if not isinstance(func, torch._ops.OpOverload):  # a higher-order op has no schema to tell
        return [x.detach() for x in _tensors((args, kwargs))]
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        # Batch norm's schemas do not own up to their writes.
        if argument.is_write or argument.name in ("running_mean", "running_var")
    ]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in _tensors(tree):
        if is_traceable_wrapper_subclass(tensor):
            yield from _storages([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif torch._C._has_storage(tensor):
            yield tensor.untyped_storage()
