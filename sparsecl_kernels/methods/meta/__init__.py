"""Methods that meta-learn features for continual learning."""
