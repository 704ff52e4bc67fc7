"""A verdict's observations in words."""

from fpsim.harness.report.document import Record

OVERFLOW, NAN = "overflow", "NaN"


def policy(verdict: Record) -> dict[str, str]:
    """What overflow and NaN were seen to give; a key is absent where that was not seen."""
    observed = verdict["observed"]
    casts = (_beyond_range(**kinds) for kinds in (observed.get("beyond_range") or {}).values())
    overflow = " / ".join(dict.fromkeys(filter(None, casts))) or ", ".join(observed.get("infinity") or ())
    return {key: words for key, words in ((OVERFLOW, overflow), (NAN, _nan(observed.get("nan") or []))) if words}


def _nan(seen: list[str]) -> str:
    """A cast's codes come as "0x7f (nan)"."""
    codes = [words.removesuffix(" (nan)") for words in seen if words.endswith(" (nan)")]
    return f"NaN ({', '.join(codes)})" if seen and len(codes) == len(seen) else ", ".join(seen)


def _beyond_range(large: list[str], infinity: list[str], **_: object) -> str:
    finite, infinite = (" or ".join(words) for words in (large, infinity))
    words = "saturates" if (finite or infinite) == "max" else finite or infinite
    return f"{words} (inf gives {infinite})" if finite and infinite and finite != infinite else words
