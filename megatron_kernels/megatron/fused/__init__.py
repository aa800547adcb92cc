"""What every family's forwards share. It knows no fork: a family passes in what is its own."""
