"""ATen nodes to an XNNPACK graph: operators, the builder, passes, tuning and the ExecuTorch entry point."""
