"""Workloads, a folder each, and the suites that list them."""
