"""Rows for dot-product units."""
