"""The Paddle-free half: the IR, its rewrites, schedules, the planner and the verifier."""
