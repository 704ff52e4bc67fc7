"""The ways in which an emulated launch can fail."""

OUT_OF_BOUNDS, RACE = "out-of-bounds", "race"


class UnsupportedInstruction(NotImplementedError):
    """The kernel uses something that has no model here. Nothing is ever skipped."""


class KernelError(RuntimeError):
    """What a GPU would also stop at: a misaligned access, a trap or a deadlock."""


class KernelFault(KernelError):
    """A bug that a GPU may let pass in silence. `kind` is OUT_OF_BOUNDS or RACE."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return self.message
