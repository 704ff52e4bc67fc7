"""add, sub, mul, fma, div, sqrt and convert, with their exception flags."""

from fpsim.harness.ops.check import Operation

# Only devices that speak rows have these, and ops/rows.py asks them.
OPERATIONS = [Operation("arithmetic", lambda declared: (), lambda check: None)]
