"""From a `DistributedStrategy` to the settings."""
