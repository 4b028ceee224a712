"""The timing loop, its stopping rules, findings and telemetry."""
