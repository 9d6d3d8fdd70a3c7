"""Measurements: the store, rows as arrays, and the files that hold them."""
