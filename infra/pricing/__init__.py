"""Offers and quotes."""
