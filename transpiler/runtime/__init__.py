"""Runs one rank's share of the IR on Paddle's executor and process groups."""
