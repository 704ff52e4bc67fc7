"""Mutants of the C and Verilog examples, scored on the directed rows of `fpsim gen` alone."""
