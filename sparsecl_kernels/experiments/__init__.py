"""Data sets, scenarios and the runner behind `sparsecl run`."""
