"""Students learn from traces and answer prompts. They import without Prefect, MLflow or polars."""
