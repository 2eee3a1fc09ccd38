"""What every graph needs before the stock runtime can load it."""
