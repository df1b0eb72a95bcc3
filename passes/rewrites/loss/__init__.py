"""Make the micro-batches add up to the whole batch."""
