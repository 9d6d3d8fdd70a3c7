"""Adapters: the code that runs inside a real engine, and sizes its steps with a step model."""
