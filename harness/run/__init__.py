"""A run's two processes, and its stages."""
