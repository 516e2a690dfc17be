"""A tagger, whose unit is a predicted entity."""

from calibrant.sources.base import Source


class Entities(Source):
    pass
