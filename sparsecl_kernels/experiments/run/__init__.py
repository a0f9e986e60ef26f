"""The runner, and the folder, metrics and plots of a run."""
