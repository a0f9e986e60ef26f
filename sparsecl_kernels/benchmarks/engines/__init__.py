"""`sparsecl bench models`: pruned, quantised and fused models against the dense int8 engines."""
