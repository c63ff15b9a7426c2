"""AutoTune: buy reasoning traces only where the student fails, and stop at a certified error."""
