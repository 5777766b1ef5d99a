"""What is known of the values that features take. The exports choose and check number formats by it.

A feature's *domain* is three numbers: its least and greatest value, and a divisor. The feature is an integer over that
divisor, or may be rounded to one without passing a threshold. A divisor of 0 says that no such grid is known.
"""

import numpy as np

BYTE_DOMAIN = (0.0, 255.0, 1.0)


def find_domains(data: np.ndarray) -> np.ndarray:
    """The domains `[features, 3]` of finite `[samples, features]`. A table of small whole numbers is one of bytes."""
    whole = (data == np.rint(data)).all(0) if data.dtype.kind == "f" else np.ones(data.shape[1])
    if whole.all() and data.min() >= 0 and 1 < data.max() <= 255:
        return np.tile(BYTE_DOMAIN, (data.shape[1], 1))
    return np.column_stack([data.min(0), data.max(0), whole]).astype(np.float64)


def are_domains(domains: np.ndarray) -> bool:
    low, high, divisor = domains.T
    return bool(np.isfinite(domains).all() and (low <= high).all() and (divisor >= 0).all())
