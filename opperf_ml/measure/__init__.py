"""Measuring on a device. Only the worker process (`child` and what it imports) loads torch."""
