"""Sources that may cost money, and the guards that they share.

`seller` says what such a source provides. `purchase` keeps the books of a wave of requests, which `live` sends as fast
as `throttle` allows, or `batch` submits. `server` and `function` are the two sellers.
"""
