"""A language model behind an OpenAI-compatible server."""

from calibrant.sources.base import Source


class Endpoint(Source):
    pass
