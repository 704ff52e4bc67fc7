"""A bare matrix product of two quantized operands."""

from dataclasses import replace
from functools import partial
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.cases.products import dense
from fpsim.golden.problems import Problem
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.adapter import Adapter
from fpsim.harness.sources.bare.binding import BLOCK, OUTPUT, OUTPUT_DTYPE, Unbound
from fpsim.harness.sources.bare.calling import refusing
from fpsim.harness.sources.bare.dequantizer import ONE, OUTPUT_DTYPES, TELLING_SCALE, levelled
from fpsim.harness.sources.bare.forms import Form, Score, best_form, forms_of, global_convention, resemblance
from fpsim.quantizer import dequantize
from fpsim.records import Packed, Quantized, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.layouts import ROW_MAJOR
from fpsim.records.operands import output_dtype

Operand = Quantized | Packed
# M, N and K all differ, so that an operand that is the wrong way round does not fit.
FIRST_SHAPE, AWKWARD_SHAPE = (128, 256, 512), (18, 256, 640)
_SIDES = {"a": "a|x|lhs|left|input|act|activation|mat_?[a1]", "b": "b|w|y|rhs|right|weight|other|mat_?[b2]"}
_SCALE, _GLOBAL = r"(block_?)?(de)?scales?(_inv)?|sfs?|s", r"global(_scale|_sf)?|gs?|(per_)?tensor_scale|scale_?2"
_TURNS = [(), ("codes", "scales"), ("codes",)]


def side_pattern(side: str, part: str) -> str:
    return rf"({_SIDES[side]})_?({part})|({part})_?({_SIDES[side]})"


class BareProduct(Adapter):
    wrapper = "a, a_scales, b, b_scales", "out"

    def bind(self) -> None:
        subjects, binding = self.limits.declared.recipes, self.binding
        if get_recipe(subjects[0]).scheme.tiled and not get_recipe(subjects[-1]).scheme.tiled:
            subjects = subjects[::-1]  # tiles are the weight's
        self.subjects = subjects[0], subjects[-1]
        self.pair = get_recipe(subjects[0]), get_recipe(subjects[-1])
        if self.pair[0].scheme.block[1] != self.pair[1].scheme.block[1]:
            raise BackendError(
                f"the blocks of {subjects[0]} and {subjects[-1]} differ along K, so they have no product"
            )
        self.two_level = self.pair[0].scheme.two_level or self.pair[1].scheme.two_level
        for side, names in _SIDES.items():
            binding.by_name(f"{side}_global", side_pattern(side, _GLOBAL), required=not self.two_level)
            binding.by_name(f"{side}_scales", side_pattern(side, _SCALE))
            binding.by_name(side, rf"q?({names})(_?(q|codes|data|values|packed|fp[468]|quant))?")
        binding.by_name("alpha", "alpha|global_scale", required=not self.two_level or "a_global" in binding)
        binding.by_name("bias", "bias")
        binding.by_name("out", f"{OUTPUT}|c|d", required=True)
        binding.setting("dtype", OUTPUT_DTYPE, required=False)
        for role, pattern in {"block": BLOCK, "m": "m", "n": "n", "k": "k"}.items():
            binding.setting(role, pattern)
        unnamed = len(binding.free(required=True)) + sum(side in binding for side in _SIDES)
        self.in_pairs = unnamed == 2 and "a_scales" not in binding
        for role in _SIDES if self.in_pairs else ("a", "a_scales", "b", "b_scales"):
            binding.by_place(role)
        if self.two_level and "a_global" not in binding and not binding.by_place("alpha", needed=False):
            raise Unbound("it has no parameter for the global scales; without them the recipe is nvfp4-1level")
        binding.complete()

    def detect(self) -> None:
        scheme = self.pair[0].scheme
        self._problems: dict[tuple[int, ...], Problem] = {}
        self.divides = self.limits.declared.global_scale == "divide"
        chooses = "dtype" in self.binding or "out" in self.binding
        self.caller.settle(partial(self._find_form, name) for name in (OUTPUT_DTYPES if chooses else ["float32"]))
        out = self._probe(self._whole(FIRST_SHAPE))
        self.returns = "float32" if out.dtype == np.float64 else out.dtype.name
        self.conventions = self.form.conventions(scheme, self.pins)
        self.conventions.append(f"a is {self.subjects[0]}, and b is {self.subjects[1]} of shape {self._b_shape}")
        if self.returns != "float32":
            self.conventions.append(f"it gives only {self.returns}, which hides the low bits of its sums")
        if idle := [self.binding.roles[role] for role in self._always_one if role in self.binding]:
            self.conventions.append(f"it is always given 1 for {' and '.join(idle)}, so other values go unchecked")
        self.members = {"scaled_mm": self.scaled_mm, "LAYOUT": self.form.declaration}
        self.members |= {"OPERANDS": self.subjects, "OUTPUT_DTYPE": self.returns}
        if self.two_level and ":" not in self.subjects[0]:
            self._find_global_convention()
        if self.limits.open_alignment:
            blocks = [scheme.block[0] or 1, self.pair[1].scheme.block[0] or 1, scheme.block[1] or 1]
            m, n, k = self.limits.alignment(self._probe, self._whole(FIRST_SHAPE), blocks, ("M", "N", "K"))[1]
            self.limits.declared = replace(self.limits.declared, multiple_of=(lcm(m, n), k))
            self.members["ROWS_OF_A"] = m

    @property
    def _always_one(self) -> tuple[str, ...]:
        """The roles of factors for which the recipes have no value."""
        if not self.two_level:
            return "a_global", "b_global", "alpha"
        return ("alpha",) if "a_global" in self.binding else ()

    @property
    def _b_shape(self) -> str:
        return "[K, N] (detected)" if self.form.turned else "[N, K]"

    def _whole(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rows, columns = self.limits.declared.multiple_of
        a, b = (recipe.scheme.block for recipe in self.pair)
        steps = lcm(rows, a[0] or 1), lcm(rows, b[0] or 1), lcm(columns, a[1] or 1)
        return tuple(-(-size // step) * step for size, step in zip(shape, steps, strict=True))

    def _find_form(self, dtype: str) -> None:
        self.dtype = dtype
        widest = min((recipe.scheme for recipe in self.pair), key=lambda scheme: scheme.element.bits)
        forms = [replace(form, turned=turned) for form in forms_of(widest, self.pins) for turned in _TURNS]
        self.form = best_form(forms, self.pair[0].scheme, self.pins, self._score)

    def _problem(self, shape: Any) -> Problem:
        """Under global scales of 1, which mean the same in both conventions."""
        if shape not in self._problems:
            problem = dense(self.pair, "trial", "", "", shape)
            a, b = (replace(q, global_scale=ONE) if q.recipe.scheme.two_level else q for q in (problem.a, problem.b))
            self._problems[shape] = replace(problem, a=a, b=b)
        return self._problems[shape]

    def _score(self, form: Form, data: str) -> Score:
        self.form, problem = form, self._problem(self._whole(AWKWARD_SHAPE if data == "awkward" else FIRST_SHAPE))
        a, b = (levelled(q) if data == "level" else q for q in (problem.a, problem.b))
        return resemblance(self._call(form.sent(a), form.sent(b), self.dtype), dequantize(a) @ dequantize(b).T)

    def _probe(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._kept((problem := self._problem(shape)).a, problem.b)

    def _kept(self, a: Quantized, b: Quantized) -> np.ndarray:
        out = self._call(self.form.sent(a), self.form.sent(b), self.dtype)
        self.caller.keep(a=a, b=b)
        return out

    def _find_global_convention(self) -> None:
        """`alpha` always multiplies."""
        pinned = self.limits.declared.global_scale
        if "a_global" in self.binding:
            if not pinned:
                a, b = (problem := self._problem(self._whole(FIRST_SHAPE))).a, problem.b
                scaled = self._kept(replace(a, global_scale=TELLING_SCALE), replace(b, global_scale=TELLING_SCALE))
                self.divides = resemblance(scaled * TELLING_SCALE**2, self._kept(a, b)) == (10, 0)
            self.conventions.append(global_convention(self.divides, pinned))
        self.members["GLOBAL_SCALE"] = "divide" if self.divides else "multiply"

    def _operand(self, side: str, q: Operand) -> dict[str, Any]:
        if q.recipe.scheme.tiled and isinstance(q, Packed) and not self.pins.layout and q.layout.name != "swizzled":
            scales = q.unpack().scales  # only the activations' scales are laid out for the hardware
            q = replace(q, scales=scales, other_layout=ROW_MAJOR)
        codes, scales = self.form.parts(q)
        if side == "b" and self.form.turned:
            codes, scales = codes.T, scales.T if "scales" in self.form.turned else scales
        values = {side: (codes, scales)} if self.in_pairs else {side: codes, f"{side}_scales": scales}
        role = f"{side}_global"
        return values | {role: self.scalar(role, self.form.scalar(1 if q.global_scale is None else q.global_scale))}

    def _call(self, a: Operand, b: Operand, dtype: str, bias: np.ndarray | None = None) -> np.ndarray:
        (m, k), n = a.shape, b.shape[0]
        values = self._operand("a", a) | self._operand("b", b) | {"m": m, "n": n, "k": k, "dtype": output_dtype(dtype)}
        if "block" in self.binding:
            values["block"] = self._block(self.pair[1].scheme)
        if "alpha" in self.binding:
            scales = [float(q.global_scale) ** (-1 if q.recipe.global_divides else 1) for q in (a, b) if q.global_scale]
            values["alpha"] = self.scalar(
                "alpha", self.form.scalar(1 if "a_global" in self.binding else np.prod(scales))
            )
        if "out" in self.binding:
            values["out"] = np.full((m, n), np.nan, output_dtype(dtype))
        if bias is not None or ("bias" in self.binding and not self.binding.is_optional("bias")):
            values["bias"] = bias
        out = self.only_array(self.caller(values, ("out",)), m * n, "floats")
        if out.shape != (m, n):
            raise BackendError(f"returned the wrong shape: {out.shape}, not {(m, n)}")
        return out

    def scaled_mm(self, a: Operand, b: Operand, *, bias: Any = None, out_dtype: str = "float32") -> np.ndarray:
        if (a.recipe.scheme, b.recipe.scheme) != (self.pair[0].scheme, self.pair[1].scheme):
            raise NotImplementedError("operands of other recipes")
        if bias is not None and "bias" not in self.binding:
            raise NotImplementedError("a bias, which it has no parameter for")
        if out_dtype != self.returns and "dtype" not in self.binding and "out" not in self.binding:
            raise NotImplementedError(f"outputs other than {self.returns}")
        if out_dtype not in WIDE_DTYPES:
            raise NotImplementedError("FP8 output")
        unusual = f"{out_dtype} output" if out_dtype != self.returns else None
        with refusing(unusual if bias is None else f"a {bias.dtype} bias with {out_dtype} output"):
            out = self._call(a, b, out_dtype, bias)
        if out.dtype.name not in (out_dtype, "float64") and unusual:
            raise NotImplementedError(f"{unusual}, which it does not give")
        return out.astype(np.float32) if out.dtype == np.float64 else out
