"""Between tensors and messages, under the method names of TorchRec's `QuantizedCommCodec`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastpath import dispatch
from fastpath.comm import torchrec
from fastpath.operators import kernels
from fastpath.operators.defining import operator
from fpsim.records import Packed, RecipeLike, get_recipe
from fpsim.records.arguments import WIDE_DTYPES, check_input_dtype
from fpsim.records.names import choose, dtype_name
from fpsim.records.wire import BACKWARD, FORWARD, wire_format


@dataclass
class Context:
    """What one exchange has shown the codec. TorchRec reads the first two fields."""

    row_dim: int
    padded_dim_sum_per_rank: list[int] | None = None
    encoded: int | None = None  # elements
    short_rows: bool = False


class Codec(ABC):
    """A message is whole rows that each decode alone; see `fpsim.records.wire`."""

    quantized_dtype = torch.uint8
    _comm_precision = None  # TorchRec's variable-batch all-to-all reads this private field of FBGEMM's codec

    def __init__(self, name: RecipeLike, row_dim: int, output_dtype: Any) -> None:
        self._layout = wire_format(name, row_dim)
        self.name, self.row_dim = str(name), self._layout.row_dim
        self.output_dtype = torch.float32 if output_dtype is None else _torch_dtype(output_dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, row_dim={self.row_dim}, output_dtype={self.output_dtype})"

    @abstractmethod
    def _encode_rows(self, rows: Tensor) -> Tensor:
        """[rows, row_dim] as bytes [rows, row_bytes]."""

    @abstractmethod
    def _decode_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse."""

    def encode(self, input_tensor: Tensor, ctx: Context | None = None) -> Tensor:
        """The elements in row-major order, as flat bytes."""
        check_input_dtype(input_tensor.dtype, cast=False)
        torchrec.check_caller(input_tensor, has_context=ctx is not None)
        values = input_tensor.detach().reshape(-1)
        missing = -len(values) % self.row_dim
        if ctx is not None:
            ctx.encoded, ctx.short_rows = len(values), ctx.short_rows or missing > 0
        if not len(values):
            return values.new_empty(0, dtype=torch.uint8)
        filled = torch.nn.functional.pad(values, (0, missing)) if missing else values
        wire = self._encode_rows(filled.reshape(-1, self.row_dim)).view(-1)
        if missing:
            wire.view(torch.int32)[-1:].fill_(missing)
        return wire

    def decode(
        self, input_grad: Tensor, ctx: Context | None = None, *, length: int | None = None, dtype: Any = None
    ) -> Tensor:
        """The flat elements of one message or of several end to end, in `dtype` or else `output_dtype`.

        Finding short rows waits for a GPU. That is spared by the `length` of a single message, which also shows whether
        whole rows were lost, or by a `ctx` that has seen only whole rows.
        """
        layout, dtype = self._layout, self.output_dtype if dtype is None else _torch_dtype(dtype)
        count = layout.rows_in(input_grad)
        if length is not None and count != layout.rows_for(length):
            raise ValueError(
                f"the buffer is truncated or too long: {length} elements take {self.calc_quantized_size(length)} "
                f"bytes, and it has {input_grad.numel()}"
            )
        if not count:
            return input_grad.new_empty(0, dtype=dtype)
        rows = input_grad.reshape(count, layout.row_bytes)
        values = self._decode_rows(rows, dtype)
        if length is not None or (ctx is not None and ctx.encoded is not None and not ctx.short_rows):
            return values.view(-1)[:length]
        missing = _field(rows, layout.missing, torch.int32)
        return without_padding(values, missing) if torch.compiler.is_compiling() else _trimmed(values, missing)

    def calc_quantized_size(self, input_len: int, ctx: Context | None = None) -> int:
        """The bytes of a message of `input_len` elements."""
        if input_len < 0:
            raise ValueError(f"input_len cannot be negative, got {input_len}")
        if ctx is not None and input_len % self.row_dim:
            # TorchRec encodes all that a rank sends at once, and only then asks where to cut it.
            if input_len < (ctx.encoded or 0):
                raise ValueError(
                    f"a split of {input_len} elements would cut a row of the {ctx.encoded} that were encoded together: "
                    f"it is not a multiple of row_dim={self.row_dim}. Choose a row_dim that divides the embedding "
                    "dimensions, or use fastpath.comm.all_to_all, which takes any sizes"
                )
            ctx.short_rows = True
        return self._layout.rows_for(input_len) * self._layout.row_bytes

    def create_context(self) -> Context:
        return Context(self.row_dim)

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: Context
    ) -> tuple[int, int]:
        """A pooled embedding's width with padding, and the padding: none if equal batches would fill whole rows."""
        if input_tensor.ndim == 1:
            return len(input_tensor), 0
        batch, rest = divmod(len(input_tensor), len(dim_per_rank))
        if any((1 if rest else batch) * dim % self.row_dim for dim in dim_per_rank):
            padded = qcomm_ctx.padded_dim_sum_per_rank = [dim + -dim % self.row_dim for dim in dim_per_rank]
            return padded[my_rank], padded[my_rank] - dim_per_rank[my_rank]
        return input_tensor.shape[1], 0


class Fp8Codec(Codec):
    """FBGEMM's rowwise FP8: E4M3 elements, or E5M2 ones for the `backward` pass."""

    def __init__(self, row_dim: int = 256, output_dtype: Any = torch.float32, backward: bool = False) -> None:
        super().__init__(BACKWARD if backward else FORWARD, row_dim, output_dtype)
        self.backward = bool(backward)

    def _encode_rows(self, rows: Tensor) -> Tensor:
        return kernels.hfp8_encode(rows, self.name)

    def _decode_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return kernels.hfp8_decode(rows, self.name, self.row_dim, dtype)


class BlockCodec(Codec):
    """Any recipe. Blocks end with their row, and a message's global scale is repeated in each of its rows."""

    def __init__(self, recipe: RecipeLike, row_dim: int = 256, output_dtype: Any = torch.float32) -> None:
        super().__init__(get_recipe(recipe), row_dim, output_dtype)
        self.recipe = get_recipe(str(self._layout.codec))

    def _encode_rows(self, rows: Tensor) -> Tensor:
        q, layout = dispatch.quantize(rows[:, None], self.recipe), self._layout
        wire = q.data.new_zeros((len(rows), layout.row_bytes))
        wire[:, layout.codes] = q.data[:, 0]
        wire[:, layout.scales] = q.scales.reshape(-1).view(torch.uint8).view(len(rows), -1)
        if q.global_scale is not None:
            wire[:, layout.global_scale] = q.global_scale.reshape(1).view(torch.uint8)
        return wire

    def _decode_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        layout, scheme = self._layout, self.recipe.scheme
        scales = _field(rows, layout.scales, torch.uint8 if scheme.scale_format else torch.float32)
        g = _field(rows, layout.global_scale, torch.float32)[:, 0] if scheme.two_level else None
        q = Packed(rows[:, None, layout.codes], scales[:, None], g, self.recipe, (len(rows), 1, self.row_dim))
        return dispatch.dequantize(q, dtype)[:, 0]


def _trimmed(rows: Tensor, missing: Tensor) -> Tensor:
    """The flat elements of decoded rows, each of which lacks its `missing` last ones."""
    row_dim = rows.shape[1]
    missing = missing * ((missing > 0) & (missing < row_dim))
    if not missing[:-1].any():
        return rows.view(-1)[: rows.numel() - int(missing[-1])]
    return rows[torch.arange(row_dim, device=rows.device) < row_dim - missing]


@operator(lambda rows, missing: rows.new_empty(torch.library.get_ctx().new_dynamic_size()))
def without_padding(rows: Tensor, missing: Tensor) -> Tensor:
    """A compiled graph cannot branch on the data, and an operator cannot return a view."""
    return _trimmed(rows, missing).clone()


def _field(rows: Tensor, where: slice, dtype: torch.dtype) -> Tensor:
    """A copy, since a received buffer may start at any address."""
    return rows[:, where].flatten().clone(memory_format=torch.contiguous_format).view(dtype).view(len(rows), -1)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, choose("output dtype", dtype_name(dtype), WIDE_DTYPES))
