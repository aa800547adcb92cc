"""A job's start: the summary of what its first step did, and its arguments for `build --run`."""
