"""Rules that trade a node for others that XNNPACK runs faster."""
