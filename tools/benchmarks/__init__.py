"""The contenders and measurements of `tools/benchmark.py`."""
