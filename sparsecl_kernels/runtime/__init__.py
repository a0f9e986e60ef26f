"""What every op stands on: back-end choice, the extension, op registration, noise, bits and the timer."""
