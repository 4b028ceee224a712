"""What to measure: manifests and requests."""
