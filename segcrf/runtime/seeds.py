"""Random numbers that depend on the run's seed and on their purpose, never on the order of execution."""

import hashlib

import numpy as np


def create_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return an independent generator for each `purpose`. Changing a purpose string changes the results."""
    key = "\0".join(map(str, (seed, *purpose)))
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest))
