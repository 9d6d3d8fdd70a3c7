"""Finding what changed between two chips, labels, bundles or MLflow runs."""
