"""Dynamic sparse training: a network that is sparse from its first step, and moves its weights."""
