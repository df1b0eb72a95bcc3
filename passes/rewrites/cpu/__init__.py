"""Rewrites that put faster CPU kernels in the place of slow ones, for the same results."""
