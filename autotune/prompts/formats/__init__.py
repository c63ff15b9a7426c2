"""A reader for each kind of file. Each gives frames of text cells."""
