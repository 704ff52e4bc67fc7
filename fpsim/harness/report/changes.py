"""What changed between two results files."""

from collections.abc import Iterator
from dataclasses import dataclass

from fpsim.harness.report.document import Record, Tested, by_backend, outcomes
from fpsim.harness.report.policies import policy


@dataclass(frozen=True)
class Changes:
    """`setup` is versions and devices; `behaviour` is what the backends did."""

    setup: list[str]
    behaviour: list[str]


def changes(old: Record, new: Record) -> Changes:
    before, after = ({tested.name: tested for tested in by_backend(document)} for document in (old, new))
    if len(before) == len(after) == 1:  # two kernels, whatever their files are called
        before = dict(zip(after, before.values(), strict=True))
    setup, behaviour = [], [f"{name}: no longer in the results" for name in before if name not in after]
    for name, now in after.items():
        if (then := before.get(name)) is None:
            behaviour.append(f"{name}: new in the results")
            then = Tested(now.backend, now.run, {})
        setup += [f"{name}: {line}" for line in _differences(then.setup, now.setup)]
        behaviour += [f"{name}: {line}" for line in _verdict_changes(then, now)]
    return Changes(setup, behaviour)


def _differences(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}"


def _verdict_changes(then: Tested, now: Tested) -> Iterator[str]:
    for key in then.verdicts | now.verdicts:
        old, new = then.verdicts.get(key), now.verdicts.get(key)
        before, after = outcomes(old, new)
        lines = [f"{before} -> {after}"] if before != after else []
        if new:
            lines += _finding_changes(old["findings"] if old else [], new["findings"])
            known = {error["cause"] for error in old["errors"]} if old else set()
            lines += [f"new error: {error['cause']}" for error in new["errors"] if error["cause"] not in known]
        if old and new:
            was, is_now = policy(old), policy(new)
            lines += _differences(*({k: side[k] for k in was if k in is_now} for side in (was, is_now)))
        yield from (f"{' '.join(key)}: {line}" for line in lines)


def _finding_changes(old: list[Record], new: list[Record]) -> Iterator[str]:
    def among(finding: Record, others: list[Record]) -> bool:
        return any((finding["fault"], finding["sentence"]) == (other["fault"], other["sentence"]) for other in others)

    yield from (f"gone: {f['fault']}: {f['sentence']}" for f in old if not among(f, new))
    yield from (f"new: {f['fault']}: {f['sentence']} Replay: {f['replay']}" for f in new if not among(f, old))
