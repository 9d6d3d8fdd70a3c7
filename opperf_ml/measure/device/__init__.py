"""The worker's side of measuring: opening a device, and timing shapes on it.

A worker is a child process that holds one device. `child` is its entry point, and `protocol` is
how the process that started it (see `measure.run`) talks to it.
"""
