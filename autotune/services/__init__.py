"""Prefect, MLflow and Dask: starting them, and keeping their picture of a run true. A run needs none of them."""
