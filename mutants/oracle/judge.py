"""Runs a mutant through its kernel's trials, in a child process that may crash or hang."""

import multiprocessing
import os
import signal
import time
import timeit
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from mutants import kernels
from mutants.limits import CALL_SECONDS, limit_memory
from mutants.oracle.trial import Arrays, Trial, Unlawful

WRONG = ("wrong-values", "raises", "hangs")
# A mutant with tiny tiles may be right, and too slow to see through.
PATIENCE_SECONDS = 20
# Working a row at a time costs a few hundred times more than tiles do, and is no hang.
HANG_SLOWDOWN = 1000


@dataclass(frozen=True)
class Ruling:
    """`outcome` is one of `WRONG`, harmless, or a reason not to score: unloadable, declines or too-slow."""

    outcome: str
    reason: str = ""
    witness: dict[str, Any] | None = None
    needs_large_shape: bool = False

    @property
    def wrong(self) -> bool:
        return self.outcome in WRONG


def shown_by(trial: Trial, outcome: str, reason: str) -> Ruling:
    return Ruling(outcome, reason, trial.witness, trial.large)


def same_bits(first: Arrays, second: Arrays) -> bool:
    return all(
        (array.shape, array.dtype) == (second[name].shape, second[name].dtype)
        and array.tobytes() == second[name].tobytes()
        for name, array in first.items()
    )


class Judge:
    def __init__(self, kernel: str, trials: list[Trial], call_seconds: float = CALL_SECONDS) -> None:
        self.kernel, self.trials, self.call_seconds = kernel, trials, call_seconds
        self.original = kernels.load(kernel, kernels.source_of(kernel))
        self.answers = [trial.call(self.original) for trial in trials]

    def rule(self, source: str) -> Ruling:
        """A fork shares the inputs and the kernel's answers, which take longer to make than most rulings."""
        reader, writer = multiprocessing.Pipe(duplex=False)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                warnings.simplefilter("ignore")
                limit_memory()
                writer.send(self.examine(source, writer))
            except BaseException:
                writer.send(traceback.format_exc())
            finally:
                os._exit(0)
        writer.close()
        try:
            last = last_message(reader)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            reader.close()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if isinstance(last, Ruling):
            return last
        if isinstance(last, str):
            raise RuntimeError(f"the oracle failed on a mutant of {self.kernel}:\n{last}")
        if last is None:
            return Ruling("unloadable", f"its import ended with status {status}")
        if status == -signal.SIGPROF:
            if self.call_seconds < HANG_SLOWDOWN * self.usual_seconds(self.trials[last]):
                return Ruling("too-slow")
            return shown_by(self.trials[last], "hangs", f"no answer in {self.call_seconds} s")
        return shown_by(self.trials[last], "raises", f"its process ended with status {status}")

    def examine(self, source: str, progress: Connection) -> Ruling:
        self.restart_timer()
        try:
            mutant = kernels.load(self.kernel, source)
        except Exception as error:
            return Ruling("unloadable", repr(error))
        ruling = Ruling("harmless")
        for index, (trial, original) in enumerate(zip(self.trials, self.answers, strict=True)):
            if time.process_time() > PATIENCE_SECONDS:
                return Ruling("too-slow")
            progress.send(index)
            self.restart_timer()
            try:
                answer = {name: np.asarray(array) for name, array in trial.call(mutant).items()}
            except NotImplementedError as error:
                # The backend protocol lets a kernel decline a case.
                ruling = Ruling("declines", str(error))
                continue
            except Exception as error:
                return shown_by(trial, "raises", f"{type(error).__name__}: {error}")
            signal.setitimer(signal.ITIMER_PROF, 0)
            if not same_bits(answer, original):
                try:
                    with np.errstate(all="ignore"):
                        trial.verify(answer)
                except Unlawful as rule:
                    return shown_by(trial, "wrong-values", str(rule))
        return ruling

    def usual_seconds(self, trial: Trial) -> float:
        return min(timeit.repeat(lambda: trial.call(self.original), number=1, repeat=5))

    def restart_timer(self) -> None:
        # It counts processor time, so a busy machine makes no hangs. Its signal ends the process, even inside NumPy.
        signal.setitimer(signal.ITIMER_PROF, self.call_seconds)


def last_message(reader: Connection) -> Any:
    message = None
    while True:
        try:
            message = reader.recv()
        except EOFError:
            return message
