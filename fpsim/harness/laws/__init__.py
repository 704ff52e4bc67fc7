"""What holds for every correct quantizer, whatever its dialect. docs/laws.md states each law with its domain."""
