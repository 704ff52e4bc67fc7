"""Makes `Packed` a torch pytree that loads under `weights_only`, without importing torch."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from fpsim.records import Packed, get_recipe
from fpsim.records.tensors import PARTS

Context = tuple[tuple[str, Any], ...]


def register_when_torch_loads() -> None:
    """`torch.load` may be a program's first use of either package, so registration cannot wait for a call."""
    if sys.modules.get("torch") is not None:
        _register()
    else:
        sys.meta_path.insert(0, _TorchWatcher())


class _TorchWatcher:
    """An import finder that leaves the finding to those after it, and acts once torch's own code has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register()

        loader.exec_module = exec_module
        return spec


def _register() -> None:
    from torch import serialization
    from torch.utils import _pytree as pytree

    def flatten_with_keys(q: Packed) -> tuple[list[Any], Context]:
        parts, context = _flatten(q)
        return [(pytree.GetAttrKey(name), part) for name, part in zip(PARTS, parts, strict=False)], context

    pytree.register_pytree_node(
        Packed,
        _flatten,
        _unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name="fpsim.Packed",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(map(tuple, json.loads(text))),
    )
    serialization.add_safe_globals([Packed])


def _flatten(q: Packed) -> tuple[list[Any], Context]:
    """The context leaves the shape to the data, so that `vmap` can add an axis and export can vary one."""
    fields = [(name, value) for name, value in q.__getstate__().items() if name not in (*PARTS, "shape")]
    odd_row = q.recipe.scheme.element.bits == 4 and bool(q.shape[-1] % 2)
    parts = [q.data, q.scales] if q.global_scale is None else [q.data, q.scales, q.global_scale]
    return parts, (*fields, ("odd_row", odd_row))


def _unflatten(parts: Iterable[Any], context: Context) -> Packed:
    (data, scales, *global_scale), fields = parts, dict(context)
    odd_row = fields.pop("odd_row")
    shape = tuple(getattr(data, "shape", ()))  # a leaf can be anything, such as one of vmap's `in_dims`
    if get_recipe(fields["recipe"]).scheme.element.bits == 4:
        shape = (*shape[:-1], 2 * (shape[-1] if shape else 1) - odd_row)
    return Packed(data, scales, global_scale[0] if global_scale else None, shape=shape, **fields)
