"""Rules that cut a heavy node into others. They see every layer as float32, so that all precisions gain."""
