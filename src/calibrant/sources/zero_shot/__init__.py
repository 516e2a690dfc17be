"""A model of entailment, asked about each label."""

from calibrant.sources.base import Source


class ZeroShot(Source):
    pass
