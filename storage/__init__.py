"""Everything on disk: run folders, prompt files, the trace store and the MLflow mirror."""
