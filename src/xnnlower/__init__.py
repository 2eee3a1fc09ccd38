"""An XNNPACK partitioner and serializer for ExecuTorch."""
