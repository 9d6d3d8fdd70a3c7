"""MLflow: the runs, their plots, and the UI."""
