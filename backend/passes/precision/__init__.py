"""Rules that turn float32 nodes between conversions into float16 and int8 nodes."""
