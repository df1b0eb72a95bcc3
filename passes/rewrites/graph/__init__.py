"""Passes on the imported graph, before it is planned."""
