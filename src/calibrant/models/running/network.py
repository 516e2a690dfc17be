"""Turn inputs into batches and batches into logits, on a private copy of the user's module."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.core.encoded import Inputs
from calibrant.core.errors import InputError
from calibrant.core.memory import is_out_of_memory
from calibrant.models.inputs import MASK, TensorInputs, TextInputs
from calibrant.models.loading import huggingface
from calibrant.models.loading.weights import float_type, private_copy
from calibrant.models.running import batching
from calibrant.models.running.batching import Batch, Batchable, ShapedRows, TokenRows
from calibrant.models.running.families import Family
from calibrant.models.streamed import StreamedInputs
from calibrant.models.text.multiple_choice import OptionScorer, PromptTokenizer
from calibrant.models.text.plain_text import PlainText
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.models.text.unmasked import masks_for


class Network:
    """`module` is the private copy: hooks and mode changes go on it, and never on the user's own."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        device: torch.device,
        tokenizer: Tokenizer | None,
        max_length: int | None,
    ) -> None:
        self.module: Any = private_copy(module, device)
        self.name, self.device, self.tokenizer, self.max_length = name, device, tokenizer, max_length
        self.dtype = float_type(module)
        self.output_dtype = torch.promote_types(self.dtype, torch.float32)
        self.budget = batching.CPU_TOKENS if device.type == "cpu" else batching.ACCELERATOR_TOKENS
        self.pads = True
        """Whether rows of different lengths may share a batch."""
        self.pretrained = huggingface.is_pretrained(module)
        if self.pretrained:
            self.pad_id = huggingface.prepare(self.module)
        else:
            self.pad_id = 0 if tokenizer is None else tokenizer.inner.pad_token_id or 0
        self.family, self.edition = Family(self.module), 2
        self._parameters = _parameters(self.module)
        self.scorer = OptionScorer(self.module, tokenizer) if isinstance(tokenizer, PromptTokenizer) else None
        """What calls `module`, for multiple choice."""

    def follow_edition(self, edition: int) -> None:
        """Read rows as they were read for a saved predictor, whose calibration holds for no other way.

        Edition 1 takes special tokens in a text for what they name, pools the padding that Longformer and
        BigBird add, and leaves BigBird to choose its attention.
        """
        self.edition = edition
        if edition == 1 and self.tokenizer is not None:
            self.tokenizer.text = PlainText(self.tokenizer.inner, ())

    def rows(self, inputs: Inputs, first: int = 0) -> Batchable:
        """`first` is the index of the first of these rows in their split, for messages."""
        if isinstance(inputs, StreamedInputs):
            return inputs
        if isinstance(inputs, TextInputs):
            if self.tokenizer is None:
                advice = "Pass tokenizer=, or give" if huggingface.reads_tokens(self.module) else "Give"
                raise InputError(
                    f"{self.name} has no tokenizer, so it cannot read texts. {advice} it tensors."
                )
            columns, truncated = self.tokenizer.encode(inputs, self.max_length)
            return TokenRows(columns, self.pad_id, self.pads, truncated, self.family.most_padded)
        assert isinstance(inputs, TensorInputs)
        if not self.pretrained:
            return ShapedRows(inputs)
        main = self.module.main_input_name
        if "1" in inputs.columns:
            raise InputError(f"{self.name} takes its inputs by name. Give several as a dict, not a tuple.")
        named = {main if key == "0" else key: column for key, column in inputs.columns.items()}
        if main not in named and "inputs_embeds" not in named:
            raise InputError(
                f"{self.name} takes {main}, but the data has only {', '.join(named)}. Rename the entry."
            )
        inputs = replace(inputs, columns={key: c for key, c in named.items() if key in self._parameters})
        return self._token_rows(inputs, first) if "input_ids" in named else ShapedRows(inputs)

    def _token_rows(self, inputs: TensorInputs, first: int) -> Batchable:
        """Ids that the user padded, on either side, with that padding taken off."""
        sample = [column[0] for column in inputs.columns.values()]
        if inputs.columns["input_ids"][0].is_floating_point():
            raise InputError(
                f"{self.name} takes token ids, but the data holds floats. Give texts or integer ids."
            )
        if any(value.ndim != 1 or value.shape != sample[0].shape for value in sample):
            return ShapedRows(inputs)
        if MASK not in inputs.columns:
            config, tokenizer = self.module.config.get_text_config(), self.tokenizer and self.tokenizer.inner
            masks = masks_for(list(inputs.columns["input_ids"]), config, tokenizer, first)
            inputs = TensorInputs({**inputs.columns, MASK: masks})
        rows = [inputs.unpadded(row) for row in range(len(inputs))]
        for number, row in enumerate(rows, first + 1):
            if not len(row["input_ids"]):
                raise InputError(f"Row {number} has no tokens, or an attention mask of all zeros. Remove it.")
            if self.max_length is not None and len(row["input_ids"]) > self.max_length:
                raise InputError(
                    f"Row {number} has {len(row['input_ids']):,} tokens, but the limit for {self.name} is "
                    f"{self.max_length:,}. Tokenise with truncation, or give texts."
                )
        columns = {name: [row[name].long().numpy() for row in rows] for name in inputs.columns}
        return TokenRows(columns, self.pad_id, self.pads, most_padded=self.family.most_padded)

    def place(self, batch: Batch) -> Batch:
        return batch.to(self.device, self.dtype)

    def logits(self, batch: Batch, *, differentiable: bool = False) -> Tensor:
        """(rows, outputs) for a placed batch, in the precision of the model."""
        if self.edition > 1 and batch.mask is not None:
            self.family.choose_attention(batch.mask.shape[1])
        try:
            mode = torch.enable_grad() if differentiable else _without_gradients()
            with (
                mode,
                torch.autocast(self.device.type, enabled=False),
                self.family.one_end_token(batch.tensors) as tensors,
            ):
                output = self._call(tensors)
        except (RuntimeError, TypeError, ValueError, IndexError, KeyError, AssertionError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            shapes = ", ".join(
                f"{'' if name.isdigit() else name + ' '}{tuple(tensor.shape)} {str(tensor.dtype)[6:]}"
                for name, tensor in batch.tensors.items()
            )
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise InputError(
                f"{self.name} failed on a batch of {shapes}: {reason}. Check that it takes such inputs."
            ) from error
        return self._as_logits(output, batch.rows)

    def _call(self, tensors: Mapping[str, Tensor]) -> Any:
        if self.scorer is not None:
            return self.scorer(**tensors)
        if "0" in tensors:
            return self.module(*tensors.values())
        parameters = self._parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return self.module(**tensors)
        if known := {name: tensor for name, tensor in tensors.items() if name in self._parameters}:
            return self.module(**known)
        return self.module(*tensors.values()) if len(tensors) == 1 else self.module(dict(tensors))

    def _as_logits(self, output: Any, rows: int) -> Tensor:
        if isinstance(output, Mapping):
            output = output.get("logits")
        elif isinstance(output, tuple | list) and output and not hasattr(output, "logits"):
            output = output[0]
        else:
            output = getattr(output, "logits", output)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise InputError(
                f"{self.name} returns no logits. Give a model with a classification head, whose forward "
                'returns a float tensor, a tuple that starts with one, or a dict with "logits".'
            )
        squeezed = rows == 1 and output.ndim < 2
        if not squeezed and (output.shape[:1] != (rows,) or sum(size > 1 for size in output.shape[1:]) > 1):
            raise InputError(
                f"{self.name} returns shape {tuple(output.shape)} for {rows} rows. Give a model that "
                "returns one vector of logits for each row."
            )
        return output.reshape(rows, -1)


def _without_gradients() -> Any:
    return torch.no_grad() if torch.compiler.is_exporting() else torch.inference_mode()


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    if hasattr(module.forward, "schema"):  # TorchScript
        names = [argument.name for argument in module.forward.schema.arguments[1:]]
        return {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names}
    return inspect.signature(module.forward).parameters
