"""Schedules as data: what each rank runs, in which order, and how long that takes."""
