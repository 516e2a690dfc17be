"""The kinds of model that `compare` takes. The first to recognise a model gets it, and the last takes any."""

from calibrant.sources.base import Given, Source
from calibrant.sources.choice import MultipleChoice
from calibrant.sources.classifier import Classifier
from calibrant.sources.embedder import Embedder
from calibrant.sources.scores import Scores

# A kind that opens rows in a way of its own comes before those that look at val to decide.
SOURCES: tuple[type[Source], ...] = (
    Scores,
    MultipleChoice,
    Embedder,
    Classifier,
)


def source_for(given: Given) -> Source:
    return next(kind for kind in SOURCES if kind.recognises(given)).start(given)
