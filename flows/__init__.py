"""The Prefect flows: `training.train_until_certified`, and `schedule.firing`, which calls it as a subflow."""
