"""A load, served on a virtual clock.

A client (traffic.py) sends requests to a replica (replica.py). The replica's scheduler
(schedulers/) forms batches, and a step model gives their time (pricing.py). An event loop
(events.py) owns the clock, and metrics.py listens. serving.py connects them for one run, run.py
holds `simulate`, and search.py looks for the best split and concurrency.
"""
