"""An estimator or a function that gives scores for rows."""

from calibrant.sources.base import Source


class Estimator(Source):
    pass
