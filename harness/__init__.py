"""On the pod: devices, compiling, timing, telemetry, stages, the worker and the record."""
