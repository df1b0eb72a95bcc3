"""The channel layer: every byte that travels between ranks goes through it."""
