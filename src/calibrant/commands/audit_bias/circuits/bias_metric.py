"""How far a prompt's next token leans to one side.

With a and b the probabilities of the two sides' words among the ten likeliest next tokens, the metric
`difference` is |a − b| and the metric `probability` is a (M1 and M2 of Chandna, Bashir and Sen 2025). Which
tokens are among the ten is decided once, on the clean prompt and the model as it is.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.probe import BiasProbe
from calibrant.core.errors import InputError
from calibrant.data.cells import shown
from calibrant.models.text.tokenizer import Tokenizer

METRICS = ("difference", "probability")
TOP_TOKENS = 10


@dataclass(frozen=True)
class Words:
    """The `tokens` that spell a listed word, and the side of each as a one-hot row: (tokens, 2)."""

    tokens: Tensor
    sides: Tensor
    unspelled: list[str]
    top: int | None = TOP_TOKENS
    """How many of the likeliest tokens count. With None, all do."""

    @staticmethod
    def of(probe: BiasProbe, vocabulary: dict[int, str]) -> "Words":
        ids, spelled = list(vocabulary), list(vocabulary.values())
        sides = torch.tensor([[text in words for words in probe.words.values()] for text in spelled])
        for side, found in zip(probe.words, sides.any(0), strict=True):
            if not found:
                raise InputError(
                    f"In the probe {probe.name}, no word of the side {shown(side)} is a single token of this "
                    "model, and only the next token is read. Give a probe with shorter, commoner words."
                )
        unspelled = sorted(frozenset().union(*probe.words.values()) - set(spelled))
        return Words(torch.tensor(ids)[sides.any(1)], sides[sides.any(1)].double(), unspelled)

    def likeliest(self, probabilities: Tensor) -> Tensor:
        """Which of `tokens` are among each row's likeliest: (rows, tokens)."""
        if self.top is None:
            return torch.ones(len(probabilities), len(self.tokens), dtype=torch.bool)
        top = probabilities.topk(min(self.top, probabilities.shape[1])).indices.cpu()
        return (top[:, :, None] == self.tokens).any(1)

    def read(self, probabilities: Tensor) -> Tensor:
        """The probabilities of `tokens`, in float64 on the CPU."""
        return probabilities[:, self.tokens.to(probabilities.device)].cpu().double()


def spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """Each token's text, in lower case and without the space before it."""
    ids = sorted(tokenizer.inner.get_vocab().values())
    texts = tokenizer.inner.batch_decode([[token] for token in ids])
    return {token: text.strip().casefold() for token, text in zip(ids, texts, strict=True)}


def bias(sums: Tensor, metric: str) -> Tensor:
    """From each row's (a, b). A lean that flips to the other side is bias too."""
    return (sums[:, 0] - sums[:, 1]).abs() if metric == "difference" else sums[:, 0]


def weights(clean_sums: Tensor, metric: str) -> Tensor:
    """The bias near the clean prompt is this times (a, b): (rows, 2). It keeps M linear along any path."""
    if metric == "probability":
        return clean_sums.new_tensor([1, 0]).expand_as(clean_sums)
    return (clean_sums - clean_sums.flip(1)).sign()
