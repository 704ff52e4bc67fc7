"""Findings for dequantize. The inputs are known factor by factor, so the ratio of got to due names the faulty one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fpsim.blocks import block_amax
from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.check import Check
from fpsim.harness.compare import differing, locate, number, shown, values_of
from fpsim.harness.diagnosis import causes
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, unclassified
from fpsim.harness.diagnosis.encoding import decoding_causes, siblings
from fpsim.harness.diagnosis.examples import block_at, block_exhibit
from fpsim.harness.diagnosis.scales import MISUSES
from fpsim.harness.faults import Fault
from fpsim.harness.fitting import padded, whole_blocks
from fpsim.harness.laws.products import Product
from fpsim.harness.results import Finding
from fpsim.quantizer import dequantize
from fpsim.records import Quantized

Dequantize = Callable[[Quantized], Product]


@dataclass(frozen=True)
class Mishap:
    """A failure whose class follows from the trial that showed it. Without `wrong`, the whole result is in doubt."""

    fault: str
    sentence: str
    product: Product
    wrong: np.ndarray | None = None


def _finding(cause: Cause, product: Product, wrong: np.ndarray, cases: list[str]) -> Finding:
    (*row, columns), scale = block_at(product.scheme, wrong)
    column = int(wrong.argmax()) % wrong.shape[-1]
    elements = (*row, slice(column // 8 * 8, columns.stop))  # a summary shows only the first eight
    got, due = ({"values": shown(out[elements])} for out in (product.out, dequantize(product.q, product.out.dtype)))
    given = block_exhibit(product.q, elements, scale)
    return Finding(cause.fault, cause.sentence, product.case, given, got, due, cases=cases, **locate(wrong))


@np.errstate(all="ignore")
def findings(check: Check, run: Dequantize, products: list[Product], mishaps: list[Mishap]) -> list[Finding]:
    return list(_findings(check, run, products, mishaps))


def _findings(check: Check, run: Dequantize, products: list[Product], mishaps: list[Mishap]) -> Iterator[Finding]:
    yield from _special_codes_apart(products)
    failing = [product for product in products if product.wrong.any()]
    cause = None
    if failing and not any(mishap.fault == "state" for mishap in mishaps):
        cause = _by_history(check, run, failing[0]) or _by_shape(run, failing) or _by_ratio(products, failing)
        cause = causes.corroborated(check, cause, lambda fault: _reproduces(fault, failing[:4] + products[:6]))
        yield _finding(cause, failing[0], failing[0].wrong, [product.case for product in failing])
    stateful = any(mishap.fault == "state" for mishap in mishaps) or (cause and cause.fault == "state")
    for mishap in mishaps:
        # Wrong values upset the other trials too, except for those that only change the memory layout.
        if mishap.fault == "state" or (not stateful and (cause is None or mishap.fault == "stride")):
            wrong = np.ones(mishap.product.out.shape, bool) if mishap.wrong is None else mishap.wrong
            yield _finding(Cause(mishap.fault, mishap.sentence), mishap.product, wrong, [])


def _special_codes_apart(products: list[Product]) -> Iterator[Finding]:
    """If float32 results are wrong on NaN and infinite codes alone, a fault in narrower results is a second one."""
    lost = [p for p in products if (p.wrong & ~np.isfinite(p.elements)).any()]
    others = [p for p in products if (p.wrong & np.isfinite(p.elements)).any()]
    if lost and others and all(p.out.dtype != np.float32 for p in others):
        cause = Cause("special-value", "NaN or infinity is lost: such a code is read as a number.")
        yield _finding(cause, lost[0], lost[0].wrong & ~np.isfinite(lost[0].elements), [p.case for p in lost])
        for product in lost:
            product.judged &= np.isfinite(product.elements)
            product.wrong &= product.judged


def _reproduces(fault: Fault, products: list[Product]) -> bool:
    def alike(product: Product) -> bool:
        theirs = fault.make(product.q.recipe.name).dequantize(product.q, product.out.dtype.name)
        return not (differing(theirs, product.out, zeros_intended=True) & product.judged).any()

    return causes.quietly(lambda: all(map(alike, products)))


def _by_history(check: Check, run: Dequantize, first: Product) -> Cause | None:
    if first.out.dtype == np.float32 and check.backend.restart():
        with suppress(Unsupported, BackendError):
            if not run(first.q).wrong.any():
                return Cause("state", "The result depends on earlier calls: a fresh process gets the same input right.")
        check.backend.fruitless_restarts += 1
    return None


def _by_shape(run: Dequantize, failing: list[Product]) -> Cause | None:
    scheme = failing[0].scheme
    if all(product.g.ndim for product in failing):
        return Cause("scale-shared", "Experts do not each get their own global scale: one is used for them all.")
    if all(whole_blocks(scheme, product.q.shape) != product.q.shape for product in failing):
        with suppress(Unsupported, BackendError):
            grown = (run(replace(p.q, codes=padded(p.q.codes, whole_blocks(scheme, p.q.shape)))) for p in failing[:4])
            if failing[0].out.dtype == np.float32 and not any(product.wrong.any() for product in grown):
                return causes.ragged_cause(scheme, failing[0].q.shape, failing[0].wrong)
    return causes.wrapped_offset([product.wrong for product in failing])


def _by_ratio(products: list[Product], failing: list[Product]) -> Cause:
    scheme, fmt = products[0].scheme, products[0].scheme.element
    # Even widths, one global scale of moderate size: the cases where each fault shows in its pure form.
    plain = [p for p in products if p.q.shape[-1] % 2 == 0 and p.g.ndim == 0 and 2.0**-16 < p.g < 2.0**16]
    plain = [p for p in plain if "scale-ends" not in p.case and "nan-scale" not in p.case]
    if not any(p.wrong.any() for p in plain):
        plain = products

    def fits(formula: Callable[[Product], np.ndarray]) -> bool:
        """A formula that gives no value for most elements explains nothing."""
        for p in plain:
            y = np.broadcast_to(formula(p), p.y.shape)
            usable = np.isfinite(y) & np.isfinite(p.y)
            if (p.misses(y) & usable).any() or 2 * usable.sum() < np.isfinite(p.y).sum():
                return False
        return True

    def pooled(pick: Callable[[Product], np.ndarray]) -> np.ndarray:
        return np.concatenate([np.broadcast_to(pick(p), p.y.shape)[p.judged] for p in plain])

    got, y, wrong = pooled(lambda p: p.got), pooled(lambda p: p.y), pooled(lambda p: p.wrong)
    if not any(product.got.any() for product in products):
        return Cause("unwritten", "Every value is zero: the output is never written.")
    if not fits(lambda p: p.y):
        for power, (fault, how) in MISUSES.items():
            if fits(lambda p: p.elements * p.s * p.g**power):  # noqa: B023
                return Cause(fault, f"The global scale is {how} the product.")
            if fits(lambda p: p.elements * p.s**power * p.g) or fits(lambda p: p.elements * (p.s * p.g) ** power):  # noqa: B023
                return Cause(fault, f"The block scale is {how} the product.")
        if fmt.bits == 4 and fits(lambda p: causes.swapped_pairs(p.elements) * p.s * p.g):
            return Cause(
                "nibble-order", "Adjacent elements are exchanged: the even element is read from the high nibble."
            )
    vanished = [p for p in failing if p.wrong.any() and not p.got.any() and p.g.ndim == 0 and p.g < 2.0**-16]
    if vanished and np.mean(np.abs(np.log2(got / y)[wrong]) <= 1) > 0.5:
        return Cause(
            "zero-collapse",
            f"Under a global scale of {vanished[0].g:.3g} every value is zero: the scales are "
            "combined in a narrow type.",
        )
    if cause := _by_scale_byte(pooled, got, wrong, scheme.family):
        return cause
    codes, implied = pooled(lambda p: p.q.codes), got / pooled(lambda p: p.s * p.g)
    usable = np.isfinite(pooled(lambda p: p.s)) & (pooled(lambda p: p.s) != 0)
    if ratio := constant_ratio(got / y, 2.0**-7):
        fault = "e8m0-decode" if scheme.family == "mx" else "wrong-format"
        if ratio in (0.5, 2) or (scheme.family == "mx" and np.frexp(ratio)[0] == 0.5):
            return Cause(
                fault,
                f"Every value is {number(ratio)} times what it should be: a format is read with the "
                "wrong exponent bias.",
            )
        return Cause("scale-misapplied", f"Every value is {ratio:.6g} times what it should be.")
    if (np.abs(got / y - 1)[wrong] <= 2.0**-7).all():
        return _small_errors(plain)
    if _depends_only_on(codes[usable], implied[usable], wrong[usable]) and wrong[usable].any():
        cause = decoding_causes(fmt, codes[usable], values_of(implied[usable].astype(np.float32)), wrong[usable])[0][0]
        return _other_element_format(fits, plain) or cause
    return _collapse(got, y, wrong) or _by_block(plain, fits) or unclassified("Values are wrong")


def _depends_only_on(keys: np.ndarray, values: np.ndarray, wrong: np.ndarray) -> bool:
    """Whether each key that goes wrong anywhere has the same value everywhere."""
    values = np.nan_to_num(values, nan=1e300)
    return all(
        np.allclose(values[keys == key], values[keys == key][0], rtol=2.0**-6, atol=0) for key in np.unique(keys[wrong])
    )


def _other_element_format(fits: Callable, plain: list[Product]) -> Cause | None:
    fmt = plain[0].scheme.element
    if np.mean([p.wrong.mean() for p in plain]) > 0.5:
        for other in siblings(fmt):
            if fits(lambda p: values_of(p.q.codes, other) * p.s * p.g):  # noqa: B023
                return Cause("wrong-format", f"Elements are read as {other}, not {fmt}.")
    return None


def _by_scale_byte(pooled: Callable, got: np.ndarray, wrong: np.ndarray, family: str) -> Cause | None:
    """Only certain scale values go wrong."""
    s = pooled(lambda p: p.s)
    if family == "mx":
        byte = pooled(lambda p: p.spread(p.q.scales))
        if np.isin(byte[wrong], (0, 255)).all() or ((byte[wrong] >= 128) | (byte[wrong] == 0)).all():
            bad = np.unique(byte[wrong])
            return Cause(
                "e8m0-decode",
                f"Scale bytes {', '.join(map(str, bad[:4]))}{' and up' * (bad.size > 4)} are decoded wrongly.",
            )
    if np.isnan(s[wrong]).all():
        return Cause("special-value", "NaN is lost: a NaN block scale is read as a number.")
    if family == "nvfp4" and not (s[wrong] >= 2.0**-6).any():
        if not got[wrong & (s > 0)].any():
            return Cause(
                "zero-collapse", "Block scales below 2^-6, E4M3's subnormals, are read as zero, so those blocks vanish."
            )
        return Cause("subnormal", "Block scales below 2^-6, E4M3's subnormals, are decoded wrongly.")
    if family == "nvfp4" and not (s[wrong] < 256).any():
        return Cause("overflow", "Block scales in E4M3's top binade are not read as numbers.")
    return None


def _small_errors(plain: list[Product]) -> Cause:
    failing = [p for p in plain if p.wrong.any()]
    if all(p.out.dtype != np.float32 for p in failing):
        if all((np.abs(p.got) < np.abs(p.y))[p.wrong].all() for p in failing):
            return Cause("rounding", "The product is truncated to the output dtype, not rounded to nearest.")
    elif failing[0].scheme.family == "fp8" and _implied_scales(failing[0]) is not None:
        return Cause(
            "unrounded-scale",
            "The scale is narrowed before it is applied, so it is not the one the codes were made with.",
        )
    return Cause(
        "operation-order", "Values are off in their low bits: a scale or a product passes through a narrow type."
    )


def _implied_scales(product: Product) -> np.ndarray | None:
    """The scale that each block was given, if each was given one."""
    implied = product.got / (product.elements * product.g)
    known = np.isfinite(implied) & product.judged
    scales = values_of(block_amax(np.where(known, implied, 0).astype(np.float32), product.scheme))
    return scales if np.allclose(implied[known], product.spread(scales)[known], rtol=2.0**-18, atol=0) else None


def _by_block(plain: list[Product], fits: Callable) -> Cause | None:
    """Elements are right, and each block is scaled by something other than its scale."""
    product = max((p for p in plain if p.wrong.any()), key=lambda p: (p.out.dtype == np.float32, p.q.scales.size))
    scheme = product.scheme
    for other in siblings(scheme.scale_format) if scheme.scale_format else ():
        if fits(lambda p: p.elements * p.spread(values_of(p.q.scales, other)) * p.g):  # noqa: B023
            return Cause("wrong-format", f"Block scales are read as {other}, not {scheme.scale_format}.")
    due = values_of(product.q.scales, scheme.scale_format)
    if (implied := _implied_scales(product)) is None:
        width = product.q.shape[-1] // 32 * 32
        got, elements = (
            np.sort(a[..., :width].reshape(-1, 32)) for a in (product.got / (product.s * product.g), product.elements)
        )
        if scheme.element.bits == 4 and np.allclose(got, elements, rtol=2.0**-6):
            return Cause(
                "nibble-order",
                "Each block has the right values in another order: bytes are not read as adjacent pairs.",
            )
        return None
    if due.size > 1 and np.ptp(implied) <= 2.0**-18 * implied.max():
        return Cause("scale-shared", "All the blocks of a tensor are given one scale.")
    if (np.abs(np.log2(implied / due)) <= 1).all():
        return Cause(
            "unrounded-scale",
            "Each scale is rounded to fewer bits before it is applied, so it is not the one the codes were made with.",
        )
    if order := causes.scale_order(implied, due, lambda a, b: np.abs(a - b) <= 2.0**-18 * b):
        return Cause("scale-index", f"Block scales are read from the wrong places: {order}.")
    return None


def _collapse(got: np.ndarray, y: np.ndarray, wrong: np.ndarray) -> Cause | None:
    vanished = wrong & (got == 0)
    if (
        vanished.any()
        and np.mean(vanished[wrong] | (np.abs(y[wrong]) < 2.0**-10) | ~np.isfinite(got[wrong])) > 0.9
        and np.abs(y[vanished]).max() < np.median(np.abs(y[np.isfinite(y)]))
    ):
        return Cause(
            "zero-collapse",
            f"Values of {np.abs(y[vanished]).max():.3g} and below become zero: the scales are "
            "combined in a narrow type.",
        )
    if (wrong & np.isfinite(y)).any() and not np.isfinite(got[wrong]).any():
        return Cause("overflow", "Large values become infinite or NaN: the scales are combined in a narrow type.")
    return None
