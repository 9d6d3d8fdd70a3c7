"""Measuring on a device. Only the worker process (`device.child` and what it imports) loads torch."""
