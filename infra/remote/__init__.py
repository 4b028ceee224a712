"""Reaching a pod: SSH, downloads and uploads."""
