"""Prompts that share tokens, laid out so that each shared token is run once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from calibrant.sources.prompted.answers import Answers, Path
from calibrant.sources.prompted.reader import Asked


@dataclass
class Tree:
    """Tokens of one `row`, each of which follows its parent and sees only its ancestors.

    `reads` maps each (question, node) to the token after which the model is read. `text` and `answer` weigh
    tokens in the row's pooled states, which are means over its questions.
    """

    row: int
    ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    reads: dict[tuple[int, int], int] = field(default_factory=dict)
    text: list[tuple[int, float]] = field(default_factory=list)
    answer: list[tuple[int, float]] = field(default_factory=list)
    _children: dict[tuple[int, int], int] = field(default_factory=dict)

    def grow(self, parent: int, ids: Sequence[int]) -> list[int]:
        """The places of these tokens, the first of which follows `parent`, or the shared start if that is -1."""
        places = []
        for token in ids:
            place = self._children.setdefault((parent, token), len(self.ids))
            if place == len(self.ids):
                self.ids.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent < 0 else self.depths[parent] + 1)
            places.append(parent := place)
        return places

    def ask(self, question: int, asked: Asked, skip: int, nodes: dict[int, Path], share: float) -> None:
        """Add a prompt without its first `skip` tokens, and these nodes of the answers."""
        places = self.grow(-1, asked.ids[skip:])
        self.text += ((places[place - skip], share / len(asked.own)) for place in asked.own)
        self.answer.append((places[-1], share))
        for index, node in nodes.items():
            self.reads[question, index] = [places[-1], *self.grow(places[-1], node)][-1]


def whole_tree(row: int, prompts: Sequence[Asked], answers: Answers, skip: int) -> Tree:
    tree = Tree(row)
    for question, asked in enumerate(prompts):
        tree.ask(question, asked, skip, dict(enumerate(answers.nodes)), 1 / len(prompts))
    return tree


def chains(row: int, prompts: Sequence[Asked], answers: Answers, leaves: Sequence[Path]) -> list[Tree]:
    """The same as plain sequences: one for each question and leaf."""
    trees = []
    for question, asked in enumerate(prompts):
        for leaf in leaves:
            nodes = {i: node for i, node in enumerate(answers.nodes) if leaf[: len(node)] == node}
            trees.append(tree := Tree(row))
            tree.ask(question, asked, 0, nodes, (leaf == leaves[0]) / len(prompts))
    return trees


def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows])


def pooling_weights(trees: Sequence[Tree]) -> Tensor:
    """(trees, 2, tokens): over the text, and at the answer."""
    weights = np.zeros((len(trees), 2, max(len(tree.ids) for tree in trees)))
    for index, tree in enumerate(trees):
        for kind, shares in enumerate((tree.text, tree.answer)):
            for place, share in shares:
                weights[index, kind, place] += share
    return torch.from_numpy(weights)


def visible(trees: Sequence[Tree], start: int) -> Tensor:
    """(trees, 1, tokens, start + tokens): what each token may attend to."""
    parents = padded([tree.parents for tree in trees], -1).numpy()
    rows, size = np.arange(len(trees)), parents.shape[1]
    seen = np.zeros((len(trees), size + 1, start + size), dtype=bool)
    seen[:, -1, :start] = True  # for the parent -1
    for place in range(size):
        seen[:, place] = seen[rows, parents[:, place]]
        seen[:, place, start + place] = True
    return torch.from_numpy(seen[:, None, :-1])
