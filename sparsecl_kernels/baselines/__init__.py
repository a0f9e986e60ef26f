"""The plain-PyTorch baselines that everything is timed against."""
