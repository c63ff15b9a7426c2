"""The parts of an audit: what holds for any run, what needs the same code, and running the stored models again."""
