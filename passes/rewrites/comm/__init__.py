"""Insert communication, and order it."""
