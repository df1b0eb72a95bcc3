"""Checks the programs of all ranks together, against the original graph. See docs/verifier.md."""

from passes.verifier.checks import Summary, verify

__all__ = ["Summary", "verify"]
