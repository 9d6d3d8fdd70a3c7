"""What a trained model is made of, and how it is stored.

A *regime* is the shapes of an op that run one device kernel, such as bf16 decode attention. Each
regime has a model of its own, and a *bundle* holds one op's regimes for one chip:

    time = roofline * exp(trend + trees)

The parts compute with NumPy, which is what training uses. `query` holds the compiled equivalent.
"""
