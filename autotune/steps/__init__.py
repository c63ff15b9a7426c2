"""The work inside each step of a run. The tasks do it, and the audit does it again."""
