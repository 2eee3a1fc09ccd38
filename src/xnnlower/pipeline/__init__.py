"""The way from a model to the bytes of a file: load, quantize, lower and write."""
