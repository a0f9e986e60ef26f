"""Methods that learn tasks one after another in shared weights."""
