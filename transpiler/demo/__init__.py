"""`transpiler demo`: a byte-level GPT on two ranks, checked against plain Paddle."""
