"""MLflow: logging runs and their models, finding them again, and serving its UI.

Only `pyfunc` is public.
"""
