"""Quantized communication: the bytes of a message, and what each rank holds after a collective."""

from fpsim.wire.collectives import run_collective
from fpsim.wire.messages import wire_decode, wire_encode

__all__ = ["run_collective", "wire_decode", "wire_encode"]
