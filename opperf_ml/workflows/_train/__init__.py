"""The `train` workflow.

`entry` holds the public call. `rows` finds what to train on, with `resume` for measuring that was
interrupted. `one_op` fits a model, and `promotion` puts it in the home. `deployment` does all this
for every op that a model runs.
"""
