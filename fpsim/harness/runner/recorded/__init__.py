"""Commands that judge recorded calls, with no backend to ask: `fpsim diagnose` and `fpsim verify`."""
