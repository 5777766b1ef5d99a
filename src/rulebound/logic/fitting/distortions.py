"""Distortions that make more of the training set: images are shifted and warped, and other features get noise."""

import numpy as np

from rulebound.logic.fitting.candidates import Candidates
from rulebound.logic.fitting.draw import Distortions

# For each strength. Standard deviations: of a shift, in pixels; of the entries of a linear map about the image's
# centre; and of the noise, as a share of that of the feature's rank.
_SHIFTS = 0, 0.33, 0.5, 0.7
_STRETCHES = 0, 0, 0.04, 0.06
_NOISES = 0, 0.12, 0.2, 0.3
STRENGTHS = range(len(_SHIFTS))
_WARP_PIXELS, _MAX_WARPS = 2**21, 2048
_FEWEST_LEVELS = 4  # Features with fewer thresholds are flags or the like, and get no noise.


def _warps(image: tuple[int, ...], strength: int, rng: np.random.Generator) -> np.ndarray:
    """Random affine maps to the nearest pixel, as `[warps, features]`. The image's edge goes on outside it."""
    channels, height, width = image
    count = int(np.clip(_WARP_PIXELS // (channels * height * width), 32, _MAX_WARPS))
    last = np.array([[height - 1], [width - 1]])
    maps = np.eye(2) + _STRETCHES[strength] * rng.normal(size=(count, 2, 2))
    places = maps @ (np.indices((height, width)).reshape(2, -1) - last / 2) + last / 2
    places = np.clip(np.rint(places + _SHIFTS[strength] * rng.normal(size=(count, 2, 1))), 0, last).astype(np.int32)
    pixels = places[:, 0] * width + places[:, 1]
    return (pixels[:, None] + height * width * np.arange(channels, dtype=np.int32)[:, None]).reshape(count, -1)


class Distorter:
    def __init__(
        self,
        candidates: Candidates,
        image: tuple[int, ...],
        is_number: np.ndarray,
        strength: int,
        rng: np.random.Generator,
    ) -> None:
        self._sources = np.arange(len(is_number), dtype=np.int32)[None]
        self._noise = np.zeros(len(is_number), np.float32)
        if strength and image:
            self._sources = _warps(image, strength, rng)
        elif strength:
            codes = candidates.codes[:, :: max(1, candidates.codes.shape[1] // 2000)]
            self._noise[:] = _NOISES[strength] * codes.std(1) * (is_number & (codes.max(1) >= _FEWEST_LEVELS))
        self.changes_samples = len(self._sources) > 1 or bool(self._noise.any())

    def __call__(self, starts: np.ndarray, rng: np.random.Generator) -> Distortions:
        return Distortions(starts, rng.integers(len(self._sources), size=len(starts)), self._sources, self._noise)
