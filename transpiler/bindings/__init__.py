"""The only code that touches Paddle's private API, so that an upgrade fails in one place."""
