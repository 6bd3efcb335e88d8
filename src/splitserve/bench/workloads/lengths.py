"""Distributions of the lengths of prompts and outputs."""

import math
import random
from collections.abc import Callable

Length = Callable[[random.Random], int]


def log_normal(median: int, sigma: float, most: int) -> Length:
    return lambda rng: min(most, max(1, round(rng.lognormvariate(math.log(median), sigma))))


def uniform(least: int, most: int) -> Length:
    return lambda rng: rng.randint(least, most)
