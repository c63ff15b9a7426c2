"""Keyed randomness: every draw is a pure function of what it is for.

No generator carries state from one draw to the next, so no result depends on batching, worker
count or interruptions, and an auditor can make any single draw again.
"""

import hashlib
import json

import numpy as np
from numpy.typing import ArrayLike

from autotune.types import Floats, Seeds

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def key(*parts: str | int) -> int:
    """A 64-bit key for a purpose, such as `key(seed, "accept", phase)`."""
    return hash64(json.dumps(parts).encode())


def mix(keys: ArrayLike, counters: ArrayLike) -> Seeds:
    """Output number `counters` of the SplitMix64 stream that starts at `keys`; they broadcast."""
    z = np.atleast_1d(np.asarray(keys, np.uint64)) + _GOLDEN * (np.atleast_1d(np.asarray(counters, np.uint64)) + 1)
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def uniform(seeds: Seeds) -> Floats:
    """A draw from (0, 1] for each seed. Zero is left out so that a weight of zero never accepts."""
    return ((seeds >> 11) + 1) * 2.0**-53
