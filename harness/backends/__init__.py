"""Devices, and the back ends that drive them."""
