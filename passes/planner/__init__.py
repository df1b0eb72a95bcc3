"""Estimates what a program costs, and chooses its cuts and its schedule."""
