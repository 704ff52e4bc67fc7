"""Golden vectors: directed inputs with the simulator's answers, and the files that hold them."""
