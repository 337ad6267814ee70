"""A simulated cluster through the real pipeline."""
