"""Commands, progress and reports."""
