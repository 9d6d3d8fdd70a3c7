"""Fitting the parts of a model. Needs SciPy; the trees need XGBoost."""
