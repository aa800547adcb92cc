"""Times the kernels against the memory limit and their peers, and tunes their schedules."""
