"""Running a user's program, and reading its figures."""
