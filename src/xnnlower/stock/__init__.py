"""ExecuTorch's own runtime, in this process or in a child."""
