"""What the Triton back ends share. Nothing outside them imports it, so Triton loads on first use."""
