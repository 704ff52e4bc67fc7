"""Quantized checkpoints on disk, to and from `Packed`. Nothing here rounds, so the fastpath may import it."""

from fpsim.checkpoints.checkpoint import Checkpoint, load_checkpoint

__all__ = ["Checkpoint", "load_checkpoint"]
