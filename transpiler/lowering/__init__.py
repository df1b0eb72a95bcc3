"""From the IR to PIR programs that Paddle's executor runs."""
