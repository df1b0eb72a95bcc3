"""Passes that keep values in the host's memory while the device does not need them."""
