"""The trainer of an eager Layer: its pipelines, which share one set of weights."""
