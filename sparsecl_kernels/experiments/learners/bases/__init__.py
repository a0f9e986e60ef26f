"""What the learners of a family of methods share."""
