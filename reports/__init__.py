"""Makes the published compatibility report. `python -m reports --help` says how."""
