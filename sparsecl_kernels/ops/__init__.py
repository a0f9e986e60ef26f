"""One folder a family: checks and gradients in `__init__`, then `reference`, `cpu` and `gpu` back ends."""
