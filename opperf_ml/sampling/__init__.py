"""Which shapes there are to measure (`grid`), and the strategies that choose among them.

`strategy` says how to add a strategy. `random`, `spread` and `adaptive` are the ones that exist.
"""
