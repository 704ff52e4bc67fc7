"""Where calls come from: a module in a worker, a bare function, a program that speaks rows, or a dump."""
