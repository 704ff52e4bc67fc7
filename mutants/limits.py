"""What a mutant may use. The oracle and the suite get the same limits, so that they agree on what a hang is."""

import resource
from collections.abc import Callable
from functools import partial

# The kernels take a few tenths of a second on the largest input.
CALL_SECONDS = 10
MEMORY_BYTES = 8 * 2**30


def limit_memory() -> None:
    """Binds this process and those that it starts."""
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    soft = MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(MEMORY_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def cpu_limit(seconds: int) -> Callable[[], None]:
    """For `preexec_fn`."""
    return partial(resource.setrlimit, resource.RLIMIT_CPU, (seconds, seconds))
