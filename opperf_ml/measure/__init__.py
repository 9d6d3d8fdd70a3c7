"""Timing operator shapes on devices.

`run` decides what to measure and stores the results. It gives each device to a worker process,
whose code is in `device`, and `workloads` builds the calls that the worker times. Only the worker
loads torch.
"""
