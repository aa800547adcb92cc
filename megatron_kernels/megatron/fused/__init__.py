"""What every family's forwards share. It names no module of a fork: a family passes those in."""
