"""What is on disk: run folders, the trace store, and the budgets' accounts."""
