"""Facts about a program that rewrites and the planner rely on."""
