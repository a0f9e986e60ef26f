"""What the GPU back ends share. Only they import the modules that need Triton, so it loads on first use."""
