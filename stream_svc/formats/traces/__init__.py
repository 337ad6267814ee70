"""Files that are read whole: PyTorch's traces and Flight Recorder dumps."""
