"""What PyTorch's optimisers and wrappers need in order to work with the layers."""
