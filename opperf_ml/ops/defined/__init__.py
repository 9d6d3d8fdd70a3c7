"""Ops that users define, in a file of fields and arithmetic.

`definition` checks such a file, and `family` makes a `Family` of it, which the rest of the product
treats as any other. `arithmetic` parses the formulas into a `program`, which is only ever data:
one interpreter, compiled once, runs them all. `saved` keeps definitions in a home.
"""
