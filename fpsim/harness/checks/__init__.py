"""One module an operation. Each lists its checks in OPERATIONS."""
