"""Spares Triton's interpreter the chores that take most of its time and change no result."""

from dataclasses import replace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def hurry(package: str) -> None:
    """For good, and for the kernels of `package`. The interpreter checks for overflow only to discard the verdict."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _set_up_once(package)
    _remember_types()


def _set_up_once(package: str) -> None:
    """It sets `tl` up anew for each device function, though the kernel or an earlier function has done so."""
    set_up, done = interpreter._patch_lang, set()

    def set_up_if_needed(function: Any) -> Any:
        module = function.__module__
        if module in done or (module.startswith(f"{package}.") and not function.__name__.endswith("_kernel")):
            return interpreter._LangPatchScope()
        if module == tl.standard.__name__:  # what it sets up for these, it never undoes
            done.add(module)
        return set_up(function)

    interpreter._patch_lang = set_up_if_needed


def _remember_types() -> None:
    """Every operation derives its result's type, shape and NumPy dtype afresh, and few of them differ."""
    init_block, init_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[tuple, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, Any] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def remembered_dtype(type: Any) -> Any:
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, remembered_dtype
