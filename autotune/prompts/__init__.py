"""People's own prompt files: read, checked, deduplicated and split."""
