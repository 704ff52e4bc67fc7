"""Built-in backends. `--backend=some-name` loads the module `some_name` here, in a worker process."""
