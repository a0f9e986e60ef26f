"""Cases drawn afresh from a seed, for every op, and judged by the targets that hold at any size."""
