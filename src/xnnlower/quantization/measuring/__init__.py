"""What samples say about a model: its ranges, its moments and its accuracy."""
