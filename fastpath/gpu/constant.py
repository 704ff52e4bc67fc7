"""The base of the records that kernels take as compile-time constants."""

from typing import Any, Self


class Constant(str):
    """A frozen dataclass that is also a string of its fields.

    Once a JIT hook is set, as vLLM sets one, Triton writes every constant as JSON, and fails on any other object.
    """

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        return super().__new__(cls, f"{cls.__name__}{fields}{named}")
