"""Jobs with known faults, written in the real formats."""
