"""What each value can be, which flows forward, and how wrong it may get, which flows back."""
