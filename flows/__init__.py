"""The phase loop as a Prefect flow, and what starts it."""
