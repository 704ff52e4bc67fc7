"""Running checks: the pytest plugin and its options, expected failures, the sweep, rows and dumps."""
