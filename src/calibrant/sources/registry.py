"""The kinds of model that `compare` takes. The first to recognise a model gets it, and the last takes any.

`answers` and `features` are not here, since `answer` and `fuse` know their kind of model and open it themselves.
"""

from calibrant.core.errors import InputError
from calibrant.sources.base import Given, Source
from calibrant.sources.choice import MultipleChoice
from calibrant.sources.classifier import Classifier
from calibrant.sources.embedder import Embedder
from calibrant.sources.endpoint import Endpoint
from calibrant.sources.entities import Entities
from calibrant.sources.estimator import Estimator
from calibrant.sources.pictures import Pictures
from calibrant.sources.prompted import Prompted
from calibrant.sources.scores import Scores
from calibrant.sources.zero_shot import ZeroShot

# A kind that opens rows in a way of its own comes before those that look at val to decide.
SOURCES: tuple[type[Source], ...] = (
    Endpoint,
    Scores,
    Estimator,
    Pictures,
    Entities,
    ZeroShot,
    Prompted,
    MultipleChoice,
    Embedder,
    Classifier,
)
_PROMPTED = (Endpoint, ZeroShot, Prompted)


def source_for(given: Given) -> Source:
    kind = next(kind for kind in SOURCES if kind.recognises(given))
    if given.prompting.prompt is not None and kind not in _PROMPTED:
        raise InputError(
            "--prompt is for a language model or a model of entailment, with --labels. Leave it out."
        )
    return kind.start(given)
