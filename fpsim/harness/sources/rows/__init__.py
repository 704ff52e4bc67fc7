"""Devices that speak rows: checking what one wrote, and calling one as a backend."""
