"""The fastpath as operators in `torch.ops.fastpath`, which torch compiles, exports and transforms without entering."""
