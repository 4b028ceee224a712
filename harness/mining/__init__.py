"""The mining worker and its stage."""
