"""A text model with no head. A linear head is fitted on its embedding of the train rows, and that is `map`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.data import Table
from calibrant.data.cells import listed
from calibrant.data.targets.discover import discover_task
from calibrant.models import Model
from calibrant.sources.base import Given
from calibrant.sources.classifier import SAMPLE, Classifier
from calibrant.sources.embedder.head import fit_head
from calibrant.sources.embedder.pooling import Embedding, has_no_head, read_embedding


@dataclass(frozen=True, kw_only=True)
class Embedder(Classifier, tag="embedder-source"):
    """The model's outputs are its pooled states. `weights` is the fitted head, (width, features + 1)."""

    embedding: Embedding
    weights: Tensor | None = None
    rare: tuple[str, ...] = ()

    learns: ClassVar[bool] = True

    @classmethod
    def recognises(cls, given: Given) -> bool:
        return given.loading.adapter is None and has_no_head(given.model, given.loading.trust_remote_code)

    @classmethod
    def start(cls, given: Given) -> Self:
        opened, loading = given.opened(cls), given.loading
        if not isinstance(rows := opened.get("train", opened["val"]), Table):
            raise InputError(
                "The model has no head, so one is fitted on labelled texts. Give a table of them."
            )
        if loading.members:
            raise InputError("The model has no head, so it can have no ensemble. Leave --member out.")
        task = discover_task(rows, given.reading.columns, names=given.names, declared=given.declared)
        embedding, most_tokens = read_embedding(given.model)
        source = cls(task=task, embedding=embedding)
        options = loading.running | {
            "layers": loading.layers,
            "max_length": loading.max_length or most_tokens,
        }
        return replace(source, models=(source._reopen(given.model, None, options),))

    def _reopen(self, place: Any, adapter: Any, options: dict[str, Any]) -> Model:
        from calibrant.models.embedding import open_embedder  # It imports transformers.

        model = open_embedder(place, pool=self.embedding.pool, **options)
        model.inspect(SAMPLE)
        return model

    def learn(self, train: Encoded, seed: int) -> Self:
        weights, rare = fit_head(self.task, train, seed)
        return replace(self, weights=weights, rare=rare)

    def finish(self, encoded: Encoded) -> Encoded:
        """Until there is a head, it leaves no columns of logits."""
        features = self.embedding(encoded.logits) if encoded.logits.shape[1] else encoded.features
        assert features is not None
        return replace(
            encoded,
            features=features,
            logits=features[:, :0] if self.weights is None else self._logits(features),
        )

    def narrow(self, outputs: Tensor) -> Tensor:
        return self._logits(self.embedding(outputs))

    def _logits(self, features: Tensor) -> Tensor:
        assert self.weights is not None
        weights = self.weights.to(features)
        return features @ weights[:, :-1].T + weights[:, -1]

    @property
    def network(self) -> Model | None:
        return None

    @property
    def head(self) -> Tensor | None:
        return self.weights

    def obstacle(self, needs: str) -> str | None:
        return None if needs in ("features", "layers") else super().obstacle(needs)

    def remarks(self) -> tuple[list[str], list[str]]:
        few = (
            f"Fewer than {FEWEST_ROWS} train rows have the label {listed(self.rare, 5)}. So that the predictor gives "
            "none of them away, the head does not learn those labels. Add rows."
        )
        note = f"The model has no head, so map is a linear one, fitted on its {self.embedding} of the train rows."
        return [note], [few] * bool(self.rare)
