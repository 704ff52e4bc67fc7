"""Rows for add, sub, mul, fma, div, sqrt and convert."""
