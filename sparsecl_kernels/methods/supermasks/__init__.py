"""Methods that learn masks over frozen weights."""
