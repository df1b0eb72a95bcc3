"""Measures real steps: for the planner, and as traces."""
