"""The parts of an audit: the rules for each kind of step, and running the stored models again."""
