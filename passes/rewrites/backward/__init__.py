"""Shape the backward pass."""
