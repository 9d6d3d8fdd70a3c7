"""Training one op, or all that a deployment runs."""
