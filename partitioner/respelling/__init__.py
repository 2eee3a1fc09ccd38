"""Rewrites a copy of the program before ExecuTorch decomposes it, where no partitioner could help afterwards."""
