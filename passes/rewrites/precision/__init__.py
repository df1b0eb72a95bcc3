"""Mixed precision, at both levels."""
