"""Checkpoints that fit any layout. `manifest`, `folder` and `reader` work without Paddle."""
