"""The steps of a round, each a Prefect task."""
