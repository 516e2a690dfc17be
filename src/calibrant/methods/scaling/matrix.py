"""Structured matrix scaling, as in probmetrics."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from calibrant.methods.scaling.affine import check_matrix_size, matrix_penalty
from calibrant.methods.scaling.vector import Vector


@dataclass(frozen=True, kw_only=True)
class Matrix(Vector):
    """Vector scaling plus off-diagonal weights M, which cost `penalty` · (k(k − 1)/n)‖M‖²."""

    diagonal: ClassVar[bool] = False

    def costs(self, classes: int, own: int) -> Tensor:
        check_matrix_size(classes)
        return matrix_penalty(classes, diagonal=own, off_diagonal=classes * (classes - 1), bias=own)
