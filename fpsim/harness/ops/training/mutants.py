"""Wrong training steps, fake quantizers, stochastic roundings and blockwise layers."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.golden.cases.training import PRETRAINING
from fpsim.gradients import Step, blockwise_linear, fake_quantize, hadamard, linear_step, quantize_stochastic
from fpsim.gradients.linear import as_rows, product
from fpsim.gradients.pretraining import noise, scaled_elements
from fpsim.harness.ops.fake_quantize.mutants import under_exact_scales
from fpsim.harness.ops.mutants import Make, Mutant
from fpsim.matmul import scaled_mm
from fpsim.quantizer import quantize
from fpsim.records import Quantized
from fpsim.records.formats import E2M1
from fpsim.records.operands import output_dtype
from fpsim.records.training import PRETRAINING_ROWS, WEIGHT_STREAM


def _stepper(change: Callable[[SimpleNamespace], dict[str, Any]]) -> Make:
    """`change` sees the arguments and the right results, and gives the results that differ."""

    def step(x: Any, weight: Any, grad_output: Any, recipe: str, *, bias: Any = None, seed: Any = None) -> Step:
        right = linear_step(x, weight, grad_output, recipe, bias=bias, seed=seed)
        given = {"x": as_rows(x), "weight": weight, "dy": as_rows(grad_output), "bias": bias, "recipe": recipe}
        results = right._asdict()
        for name, value in change(SimpleNamespace(**given, seed=seed, **results)).items():
            results[name] = None if value is None else value.astype(x.dtype).reshape(results[name].shape)
        return Step(**results)

    return lambda subject: SimpleNamespace(RECIPES=[subject.replace(PRETRAINING, "nvfp4")], linear_step=step)


def _forward(s: SimpleNamespace, x: np.ndarray, weight: np.ndarray) -> dict[str, Any]:
    return {"output": x.astype(np.float64) @ weight.astype(np.float64).T + s.bias.astype(np.float64)}


def _one_sided_hadamard(s: SimpleNamespace) -> dict[str, Any]:
    rotated = hadamard(s.dy.T)
    plain = np.pad(s.x.T, ((0, 0), (0, rotated.shape[1] - len(s.x))))
    gradient = quantize_stochastic(rotated, seed=s.seed, stream=WEIGHT_STREAM)
    return {"grad_weight": scaled_mm(gradient, quantize(plain, PRETRAINING_ROWS))}


def _stuck_seed(s: SimpleNamespace) -> dict[str, Any]:
    return linear_step(s.x, s.weight, s.dy, s.recipe, seed=0)._asdict()


def _rounder(codes_of: Callable[[np.ndarray, int], np.ndarray]) -> Make:
    """`codes_of(scaled elements, seed)`."""

    def rounded(x: np.ndarray, *, seed: int) -> Quantized:
        q = quantize(x, PRETRAINING_ROWS)
        return replace(q, codes=codes_of(scaled_elements(x, q), seed))

    return lambda _: SimpleNamespace(quantize_stochastic=rounded)


def _with(scaled: np.ndarray, random_bits: np.ndarray) -> np.ndarray:
    return encode(scaled, E2M1, rounding="stochastic", random_bits=random_bits)


def _carry_masked(scaled: np.ndarray, seed: int) -> np.ndarray:
    return encode(scaled, E2M1, rounding="toward-zero") & 0xE | _with(scaled, noise(scaled.shape, seed)) & 1


def _uniform_dither(scaled: np.ndarray, seed: int) -> np.ndarray:
    """Noise as wide as the narrowest gap, whatever the gap."""
    return encode(scaled + (noise(scaled.shape, seed) / np.float32(512) - np.float32(0.25)), E2M1)


def _paired_noise(scaled: np.ndarray, seed: int) -> np.ndarray:
    return _with(scaled, noise(scaled.shape, seed)[..., np.arange(scaled.shape[-1]) & ~1])


def _narrow_noise(scaled: np.ndarray, seed: int) -> np.ndarray:
    bits = noise(scaled.shape, seed)
    return _with(scaled, bits - bits // 16)


def _own_generator(scaled: np.ndarray, seed: int) -> np.ndarray:
    return _with(scaled, np.random.default_rng(seed).integers(0, 1 << 16, scaled.shape, np.uint16))


def _layer(function: Callable[..., tuple[np.ndarray, np.ndarray]]) -> Make:
    return lambda _: SimpleNamespace(
        blockwise_linear=lambda x, weight, dtype, *, bias: function(x, weight, dtype, bias)
    )


def _relabelled(x: np.ndarray, weight: np.ndarray, dtype: str, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    output, stored = blockwise_linear(x, weight, "e4m3fn", bias=bias)
    return output, stored.view(output_dtype(dtype))


def _fn_only(x: np.ndarray, weight: np.ndarray, dtype: str, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if dtype.endswith("fnuz"):
        raise ValueError(f"Unsupported dtype: {dtype}")
    return blockwise_linear(x, weight, dtype, bias=bias)


def _read_as_fn(x: np.ndarray, weight: np.ndarray, dtype: str, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    output, stored = blockwise_linear(x, weight, dtype)
    return 2 * output + bias, stored


def _step(name: str, subject: str, bug: str, change: Callable[..., Any], fault: str = "gradient") -> Mutant:
    return Mutant(name, fault, "linear_step", subject, bug, _stepper(change))


def _rounding(name: str, bug: str, codes_of: Callable[..., np.ndarray], fault: str = "stochastic") -> Mutant:
    return Mutant(name, fault, "quantize_stochastic", "nvfp4", bug, _rounder(codes_of))


def _blockwise(name: str, subject: str, bug: str, function: Callable[..., Any]) -> Mutant:
    return Mutant(name, "wrong-format", "blockwise_linear", subject, bug, _layer(function))


MUTANTS = [
    _step("no-bias-gradient", "nvfp4", "The bias gets no gradient.", lambda s: {"grad_bias": None}),
    _step("no-weight-gradient", "nvfp4", "The weight gets no gradient.", lambda s: {"grad_weight": None}),
    _step(
        "unfilled-transpose",
        "fp8-e4m3fn-128x128",
        "The backward's copy of the weight is zero.",
        lambda s: {"grad_input": 0 * s.grad_input},
    ),
    _step(
        "wide-weight-backward",
        "nvfp4",
        "dx uses the unquantized weight.",
        lambda s: {"grad_input": product(s.dy, s.weight)},
    ),
    _step(
        "wide-input-backward",
        "mxfp4",
        "dW uses the unquantized input.",
        lambda s: {"grad_weight": product(s.dy.T, s.x)},
    ),
    _step(
        "mean-bias-gradient",
        "mxfp8-e4m3",
        "The bias gradient is a mean.",
        lambda s: {"grad_bias": s.grad_bias / len(s.dy)},
    ),
    _step("transposed-gradient", "nvfp4-2d", "dW is laid out transposed.", lambda s: {"grad_weight": s.grad_weight.T}),
    _step(
        "weight-only-forward",
        "nvfp4",
        "Training leaves the input unquantized.",
        lambda s: _forward(s, s.x, fake_quantize(s.weight, s.recipe)),
    ),
    _step(
        "exact-scale-forward",
        "nvfp4",
        "Training does not round the block scales.",
        lambda s: _forward(s, under_exact_scales(s.x, s.recipe), under_exact_scales(s.weight, s.recipe)),
    ),
    _step(
        "layer-without-bias", "nvfp4", "The layer omits its bias.", lambda s: {"output": s.output - s.bias}, "epilogue"
    ),
    _step("one-sided-hadamard", PRETRAINING, "Only one operand of dW is transformed.", _one_sided_hadamard),
    _step("step-with-stuck-seed", PRETRAINING, "Every step has the same noise.", _stuck_seed, "stochastic"),
    Mutant(
        "unnormalized-hadamard",
        "gradient",
        "hadamard",
        "16",
        "The factor of 1/4 is missing.",
        lambda _: SimpleNamespace(hadamard=lambda x: 4 * hadamard(x)),
    ),
    _rounding("noise-too-low", "The random bits sit too low.", lambda v, seed: _with(v, noise(v.shape, seed) >> 3)),
    _rounding(
        "noise-one-bit-short", "The top random bit is lost.", lambda v, seed: _with(v, noise(v.shape, seed) >> 1)
    ),
    _rounding("carry-masked", "The carry into the exponent is lost.", _carry_masked),
    _rounding("stuck-seed", "The seed is always zero.", lambda v, _: _with(v, noise(v.shape, 0))),
    _rounding(
        "32-bit-seed", "The seed's high word is dropped.", lambda v, seed: _with(v, noise(v.shape, seed % 2**32))
    ),
    _rounding(
        "noise-per-row",
        "Each row restarts the counter.",
        lambda v, seed: _with(v, np.resize(noise(v.shape[-1:], seed), v.shape)),
    ),
    _rounding("noise-per-pair", "Both codes of a byte get one number.", _paired_noise),
    _rounding("noise-slightly-low", "The noise spans 15/16 of a gap.", _narrow_noise),
    _rounding("not-stochastic", "Elements are rounded to nearest.", lambda v, _: encode(v, E2M1)),
    _rounding("uniform-dither", "The noise does not grow with the gap.", _uniform_dither),
    _rounding(
        "stochastic-zeros", "The convert is compiled out.", lambda v, _: np.zeros(v.shape, np.uint8), "unwritten"
    ),
    _blockwise(
        "fp8-dtype-ignored",
        "e4m3fnuz",
        "The layer is always e4m3fn.",
        lambda x, w, _, bias: blockwise_linear(x, w, "e4m3fn", bias=bias),
    ),
    _blockwise("fp8-dtype-relabelled", "e5m2", "e4m3fn bytes are stored under another dtype.", _relabelled),
    _blockwise("fnuz-refused", "e5m2fnuz", "The fnuz types are refused.", _fn_only),
    _blockwise("fnuz-weight-read-as-fn", "e4m3fnuz", "The product reads fnuz weights as fn.", _read_as_fn),
]


def _speaking(dialect: str) -> Make:
    def step(x: Any, weight: Any, grad_output: Any, recipe: str, *, bias: Any = None) -> Step:
        return linear_step(x, weight, grad_output, f"{recipe}:{dialect}", bias=bias)

    return lambda subject: SimpleNamespace(RECIPES=[subject], linear_step=step)


_DIALECTS = [
    ("nvfp4", "compressed-tensors"),
    ("mxfp4", "modelopt"),
    ("mxfp8-e4m3", "torchao-ceil"),
    ("fp8-e4m3fnuz-row", "rocm224"),
]
LAWFUL = [
    _rounding("own-generator", "", _own_generator, ""),
    _rounding("multiplier-an-ulp-low", "", lambda v, seed: _with(np.nextafter(v, 0), noise(v.shape, seed)), ""),
    *(
        Mutant(f"linear_step in {scheme}:{dialect}", "", "linear_step", scheme, "", _speaking(dialect))
        for scheme, dialect in _DIALECTS
    ),
]
