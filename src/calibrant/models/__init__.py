"""Hugging Face and plain PyTorch models as a trunk and a head, run once for each row."""

from calibrant.models.inputs import TensorInputs, TextInputs
from calibrant.models.model import Encoding, Model
from calibrant.models.opening import open_model
from calibrant.models.tensor_data import is_tensor_data, tensor_rows

__all__ = ["Encoding", "Model", "TensorInputs", "TextInputs", "is_tensor_data", "open_model", "tensor_rows"]
