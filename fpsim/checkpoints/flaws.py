"""What can be wrong with a checkpoint's files, before any value is read."""

from typing import NamedTuple


class Flaw(NamedTuple):
    """`cause` is a key of the audit's table, `name` the layer or tensor, and `detail` what was seen there."""

    cause: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


class Unreadable(ValueError):
    """A layer's tensors do not make up a quantized weight."""

    def __init__(self, flaw: Flaw) -> None:
        super().__init__(f"cannot read {flaw}")
        self.flaw = flaw
