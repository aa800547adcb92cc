"""What every op shares: its definition, its arguments, the launch and its replay."""
