"""From the user's PIR program to the IR."""
