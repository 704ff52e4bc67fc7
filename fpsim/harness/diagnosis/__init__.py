"""From failures to causes: by the evidence, and by finding a catalogued fault that gives the same wrong bits."""
