"""The plain-PyTorch rivals that everything is timed against."""
