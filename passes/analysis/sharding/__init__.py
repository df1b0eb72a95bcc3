"""Finds what the ranks along an axis can share out, by the rules of ops."""
