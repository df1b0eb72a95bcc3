"""Put ops on stages and in sections, and state on the ranks that use it."""
