"""Finding the layers of a model, and swapping them for other forms."""
