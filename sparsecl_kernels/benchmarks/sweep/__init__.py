"""Cases drawn afresh from a seed, for every op."""
