"""A model of pictures."""

from calibrant.sources.base import Source


class Pictures(Source):
    pass
