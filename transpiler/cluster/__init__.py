"""Who this process is in its job, and how the job starts and ends."""
