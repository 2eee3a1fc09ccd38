"""Ceilings on what a graph may ask for. They are far above real models, and stop a damaged one early."""

MAX_ARGUMENTS = 4096  # ExecuTorch's runtime refuses a delegate with more.
MAX_NODES = 1_000_000
MAX_VALUES = 4_000_000
MAX_ELEMENTS = 2**32 - 1  # In one tensor.
MAX_WINDOW_EXTENT = 2**24 - 1  # A dilated kernel, a stride, a padding or a resized image, along one axis.
MAX_PROGRAM_RANK = 16  # Of a tensor outside a delegate, as in ExecuTorch.
