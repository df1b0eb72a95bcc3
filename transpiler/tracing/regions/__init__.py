"""Eager regions: the calls that a trace cannot follow, which run as they are at each step."""
