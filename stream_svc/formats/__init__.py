"""Bytes or rows in, model out. One module or folder for each format."""
