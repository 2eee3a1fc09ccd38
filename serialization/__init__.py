"""The XNNPACK graph as typed nodes and values, and its bytes. Imports neither torch nor ExecuTorch."""
