"""Decides whether a mutant is really wrong, without the suite or the simulator.

The mutant runs beside its kernel on ordinary finite data, smallest shape first. Equal bits are harmless. Other bits
are wrong only if they break a rule that binds every correct implementation: the laws of docs/faults.md that one call
can break, the documented layout, or the bound of docs/matmul.md. So another rounding, scale rule or order
of summation is harmless, and so is a bug that shows only on NaN or at the ends of the range.
"""
