import numpy as np

from rulebound.logic.fitting.draw import SamplePool
from rulebound.logic.fitting.teacher import taught


def test_the_teacher_finds_the_chances_behind_noisy_labels():
    rng = np.random.default_rng(0)
    codes = rng.integers(8, size=(2, 40_000), dtype=np.uint8)
    chances = np.where(codes[0] > 4, 0.9, 0.1 + 0.05 * codes[1])
    labels = rng.random(len(chances)) < chances
    pool = SamplePool(codes, np.array([~labels, labels], np.float32), np.ones(len(labels), np.float32))
    assert np.abs(taught(pool).targets - [1 - chances, chances]).mean() < 0.025
