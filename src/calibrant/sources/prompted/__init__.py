"""A language model that is asked for a label."""

from calibrant.sources.base import Source


class Prompted(Source):
    pass
