"""The Prefect tasks. Each takes what it reads as arguments, and returns what the flow records of it."""

from prefect.cache_policies import NO_CACHE

NO_RESULTS = {"cache_policy": NO_CACHE, "persist_result": False}  # the run's folder is the only state
