"""A backbone with a new head, set up to learn quickly, and put back in plain form to be saved."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.core.errors import InputError
from calibrant.core.likelihood import likelihood_of
from calibrant.core.task import Task
from calibrant.models.inputs import TextInputs
from calibrant.models.internals.head import watching
from calibrant.models.loading import huggingface
from calibrant.models.loading.quiet import quiet
from calibrant.models.running.batching import CPU_TOKENS, TokenRows
from calibrant.models.running.families import Family
from calibrant.models.text.tokenizer import Tokenizer

ADAPTER = "adapter"
_HEAD_RATE = 5.0
_STANDARDISING_ROWS = 512


class Penalised(NamedTuple):
    """The output of a model that adds a `penalty` to each row's loss."""

    logits: Tensor
    penalty: Tensor


class Learner:
    """`head` names the modules that start from random weights, in the order in which they run.

    While it trains, a regression predicts standardised targets and a pooled head reads standardised states.
    Both are affine maps, which `save` folds into the head's weights. A language model has no new head, and is
    run through a `scorer` that holds it.
    """

    def __init__(
        self,
        classifier: Any,
        head: Sequence[str],
        task: Task,
        targets: Tensor,
        tokenizer: Tokenizer,
        length: int | None,
        scorer: nn.Module | None = None,
    ) -> None:
        self.module: Any = scorer or classifier
        self.adapted: Any = None
        self._classifier, self._head, self.task = classifier, tuple(head), task
        self._tokenizer, self._length = tokenizer, length
        self._config = classifier.config.get_text_config()
        self._own = {name: getattr(self._config, name, None) for name in ("pad_token_id", "use_cache")}
        self.pad_id = huggingface.prepare(classifier)
        self._family = Family(classifier)
        self._target_scale: tuple[Tensor, Tensor] | None = None
        self._state_scale: tuple[Tensor, Tensor] | None = None
        if scorer is None:
            self._start_at_base_rates(task, targets)

    def rows(self, *parts: TextInputs) -> TokenRows:
        """The parts tokenised and joined, to be padded as this model needs."""
        columns, truncated = zip(*(self._tokenizer.encode(part, self._length) for part in parts), strict=True)
        joined = {name: [row for part in columns for row in part[name]] for name in columns[0]}
        family = self._family
        return TokenRows(joined, self.pad_id, True, sum(truncated), family.most_padded, family.pads_left)

    def run(
        self, module: nn.Module, rows: TokenRows, items: Sequence[int], device: torch.device
    ) -> tuple[Tensor, Tensor | float]:
        """The task's logits, always in float32, and any penalty. `module` is `self.module` or a wrapper of it."""
        batch = rows.batch(items).to(device, torch.float32)
        self._family.choose_attention(batch.tensors["input_ids"].shape[1])
        output = module(**batch.tensors)
        logits, penalty = output.logits.float(), output.penalty if isinstance(output, Penalised) else 0.0
        return logits[:, 1:] - logits[:, :1] if self.task.kind == "binary" else logits, penalty

    def _linears(self) -> list[nn.Linear]:
        """The head's linear layers. With LoRA, the copies that are trained."""
        modules = (part for name in self._head for part in self._classifier.get_submodule(name).modules())
        return [part for part in modules if isinstance(part, nn.Linear) and part.weight.requires_grad]

    @torch.no_grad()
    def _start_at_base_rates(self, task: Task, targets: Tensor) -> None:
        """Otherwise the first steps bend the whole backbone only to learn how rare each label is."""
        output = self._linears()[-1]
        if output.bias is None:  # GPT-2's states are so large that random weights would saturate the link.
            output.weight.mul_(0.01)
        else:
            output.weight.mul_(0.5)
        if task.kind == "regression":
            centre = targets.double().mean(0) * (output.bias is not None)
            spread = (targets - centre).square().mean(0).sqrt()
            self._target_scale = centre, torch.where(spread > 0, spread, 1)
        elif output.bias is not None:
            likelihood = likelihood_of(task)
            if task.kind == "multiclass":
                rates = (targets.bincount(minlength=task.width) + 1) / (len(targets) + task.width)
            else:
                rates = (targets.sum(0) + 1) / (len(targets) + 2)
            output.bias.zero_()[-task.width :] = likelihood.unlink(rates)

    def standardise(self, targets: Tensor) -> Tensor:
        if self._target_scale is None:
            return targets
        centre, spread = self._target_scale
        return (targets - centre) / spread

    def freeze_embeddings(self) -> None:
        for part in self._classifier.modules():
            if isinstance(part, nn.Embedding):
                part.requires_grad_(False)

    def add_lora(self, rank: int, blocks: int | None, **settings: Any) -> None:
        """Adapters on every linear layer of the backbone, or of its top `blocks`. The head is trained in full."""
        from peft import LoraConfig, get_peft_model
        from transformers.pytorch_utils import Conv1D

        # A language model's output layer may be tied to its embeddings, which merging would change.
        output = None if self._head else self._classifier.get_output_embeddings()
        layers = {
            name: part
            for name, part in self._classifier.named_modules()
            if isinstance(part, nn.Linear | Conv1D) and not self._in_head(name) and part is not output
        }
        if blocks is not None:
            top = _top_blocks(self._classifier, list(layers), blocks)
            layers = {name: part for name, part in layers.items() if name.startswith(top)}
        config = LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=list(layers),
            modules_to_save=list(self._head) or None,
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in layers.values()),
            **settings,
        )
        self.adapted = get_peft_model(self._classifier, config)
        if self.module is self._classifier:
            self.module = self.adapted

    @torch.no_grad()
    def standardise_states(self, rows: TokenRows, shuffled: np.ndarray, device: torch.device) -> None:
        """A few of GPT-2's dimensions are hundreds of times larger than the rest, which stalls a new head.

        They are measured on the rows that come first in `shuffled`.
        """
        first, states, sample = self._linears()[0], [], shuffled[:_STANDARDISING_ROWS]
        columns = {name: [own[row] for row in sample] for name, own in rows.columns.items()}
        rows = replace(rows, columns=columns)
        self.module.to(device).eval()
        with watching(first) as seen:
            for chosen in rows.plan(CPU_TOKENS):
                self.run(self.module, rows, chosen, device)
                states.append(seen[0])
        spread, centre = torch.std_mean(torch.cat(states), 0, correction=0)
        spread = spread.clamp_min(spread.median() / 4) if spread.median() > 1e-4 else torch.ones_like(spread)
        self._state_scale = centre, spread
        self._hook = first.register_forward_pre_hook(lambda _, args: (args[0] - centre) / spread)

    def _in_head(self, name: str) -> bool:
        name = name.removeprefix("base_model.model.") + "."
        return name.startswith(tuple(f"{module}." for module in self._head))

    def rate_factor(self, parameter: str) -> float:
        """Random weights have further to go than trained ones. LoRA's rate is high already."""
        return _HEAD_RATE if self._in_head(parameter) and self.adapted is None else 1.0

    def describe(self) -> dict[str, int | None]:
        parameters = list(self.module.parameters())
        return {
            "parameters": sum(p.numel() for p in parameters),
            "trained_parameters": sum(p.numel() for p in parameters if p.requires_grad),
            "max_length": self._length,
        }

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """Write an ordinary model, with any adapters merged into it and also kept apart. Ends the training."""
        if self._state_scale is not None:
            first = self._linears()[0]
            centre, spread = self._state_scale
            self._hook.remove()
            first.weight.div_(spread)
            first.bias.sub_(first.weight @ centre)
        if self._target_scale is not None:
            output = self._linears()[-1]
            centre, spread = (part.to(output.weight) for part in self._target_scale)
            output.weight.mul_(spread[:, None])
            if output.bias is not None:
                output.bias.mul_(spread).add_(centre)
        for name, value in self._own.items():
            setattr(self._config, name, value)
        with quiet(), warnings.catch_warnings():
            # Flan-T5's never were, though its config says so.
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            if self.adapted is not None:
                self.adapted.save_pretrained(folder / ADAPTER, save_embedding_layers=False)
                self.adapted.merge_and_unload()
            self._classifier.save_pretrained(folder)
        if self._length is not None:  # so that the model is used as it was trained
            self._tokenizer.inner.model_max_length = self._length
        self._tokenizer.save(folder)


def _top_blocks(model: nn.Module, layers: Sequence[str], count: int) -> tuple[str, ...]:
    """Prefixes of the last `count` blocks: the members of the outermost lists that hold any of `layers`."""
    blocks: list[str] = []
    for name, part in model.named_modules():
        if isinstance(part, nn.ModuleList) and not name.startswith(tuple(blocks)):
            members = (f"{name}.{index}." for index in range(len(part)))
            blocks += [member for member in members if any(layer.startswith(member) for layer in layers)]
    if count > len(blocks):
        raise InputError(
            f"lora_blocks is {count}, but the model has only {len(blocks)}. Lower it, or leave it out."
        )
    return tuple(blocks[-count:])
