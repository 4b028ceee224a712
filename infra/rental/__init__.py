"""A rental's life: its phases, its lease on disk, and the loop that drives it to its end."""
