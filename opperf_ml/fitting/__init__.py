"""Fitting the parts of a model to measurements. It needs SciPy, and the trees need XGBoost.

A regime is the shapes of an op that run one kernel, such as bf16 decode attention. Its model is

    time = roofline x exp(trend + trees)

The roofline (`roofline`) is a formula of the shape's arithmetic and memory traffic, which carries
extrapolation. The trend (`trend`) is a smooth correction to its logarithm, and the trees (`trees`)
learn the steps that a smooth function misses. `smooth` fits the first two and `layers` adds the
third. `folds` cross-validates all three, `tuning` chooses their settings, `conformal` turns the
cross-validated errors into intervals, and `assemble` puts each regime's model together.
"""
