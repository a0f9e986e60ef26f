"""Methods that make one network sparse."""
