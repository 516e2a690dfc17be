"""Models that write their answer: causal ones and encoder-decoders.

The answer is decoded once, greedily. Later passes are teacher-forced on it, since the tokens of separately
sampled answers would not line up.
"""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calibrant.core.errors import InputError
from calibrant.data.questions.judges import Question, holds, words
from calibrant.models.qa.evidence import Answer, Reader, Steps, Trace, compact, condense, kept_depths, rivals
from calibrant.models.running.families import Family
from calibrant.models.text.long_text import CHARACTERS_AT_ONCE, token_count

_NULL = "unanswerable"
_BREAK = "\ufdd0"  # never a character of a text, by Unicode's promise
_FIELDS = re.compile(r"\{(question|context)\}")


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    truncated: bool

    @property
    def size(self) -> int:
        return len(self.ids)


class GenerativeReader(Reader[Prompt]):
    @property
    def _causal(self) -> bool:
        return self.asking.kind == "causal"

    @property
    def _chat(self) -> bool:
        return self._causal and bool(self.tokenizer.chat_template)

    @cached_property
    def _line_ends(self) -> list[int]:
        """A causal model with no chat template never stops by itself, so its answer ends with its line."""
        if self._chat or not self._causal:
            return []
        pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return [token for token, piece in enumerate(pieces) if "\n" in piece]

    def prompt(self, question: Question) -> Prompt:
        """The question's tokens. A passage that does not fit loses its end."""
        context, limit = question.context, self.asking.max_length
        while (size := self._size(question, context)) > limit and context:
            context = context[: len(context) * limit // size]
        if size > limit:
            raise InputError(
                f"The question {question.text[:60]!r} takes {size:,} tokens with its prompt, but the "
                f"limit is {limit:,}. Shorten it, or raise --max-length."
            )
        return Prompt(torch.tensor(self._encode(question, context)), context != question.context)

    def _size(self, question: Question, context: str) -> int:
        if len(question.text) + len(context) <= CHARACTERS_AT_ONCE:
            return len(self._encode(question, context))
        around = 0 if self._chat else self.tokenizer.num_special_tokens_to_add()
        return around + token_count(self._render(question, context), self._rendered_ids)

    def _encode(self, question: Question, context: str) -> list[int]:
        text = self._render(question, context)
        if _BREAK not in text:
            return self.tokenizer(text, add_special_tokens=not self._chat, verbose=False)["input_ids"]
        framed = self.tokenizer("a", add_special_tokens=not self._chat, return_special_tokens_mask=True)
        start, size = framed["special_tokens_mask"].index(0), framed["special_tokens_mask"].count(0)
        return [*framed["input_ids"][:start], *self._rendered_ids(text), *framed["input_ids"][start + size :]]

    def _rendered_ids(self, text: str) -> list[int]:
        """The templates' special tokens count as such, and the broken ones of the question and passage do not."""
        ids: list[int] = []
        for index, part in enumerate(self._text.pattern.split(text)):
            special = index % 2
            ids += (
                self.tokenizer.convert_tokens_to_ids([part])
                if special
                else self._ids(part.replace(_BREAK, ""))
            )
        return ids

    def _broken(self, value: str) -> str:
        if not self._text.holds_special(value):
            return value
        return self._text.pattern.sub(lambda token: _BREAK.join(token[0]), value) + _BREAK

    def _render(self, question: Question, context: str) -> str:
        values = {"question": self._broken(question.text), "context": self._broken(context)}
        template = self.asking.prompt or self._default_template(bool(question.context))
        text = _FIELDS.sub(lambda field: values[field[1]], template)
        if self._chat:
            turn = [{"role": "user", "content": text}]
            # Some templates print today's date, which would change the answers from one day to the next.
            text = self.tokenizer.apply_chat_template(
                turn,
                tokenize=False,
                add_generation_prompt=True,
                date_string="1 Jan 2025",
                enable_thinking=False,
            )
        return text

    def _default_template(self, has_context: bool) -> str:
        task = "Answer in one short sentence."
        if has_context:
            task = "{context}\n\nAnswer with a short phrase from the text above."
        if self.asking.allow_null:
            task += f' If there is no answer, say "{_NULL}".'
        return task + "\nQuestion: {question}" + ("" if self._chat else "\nAnswer:")

    def read(self, model: Any, prompts: Sequence[Prompt]) -> list[Trace]:
        from transformers import GenerationConfig  # Slow, and a classifier does not need it.

        family, longest = Family(model), max(prompt.size for prompt in prompts)
        if len(prompts) > 1 and longest + self.asking.max_new_tokens > family.most_padded:
            return [self.read(model, [prompt])[0] for prompt in prompts]
        family.choose_attention(longest)
        stops = self._stops(model)
        pad = self.tokenizer.pad_token_id or 0
        side = "left" if self._causal else "right"
        ids = pad_sequence([prompt.ids for prompt in prompts], True, pad, side)
        mask = pad_sequence([torch.ones_like(prompt.ids) for prompt in prompts], True, 0, side)
        settings = GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_length=0,
            max_new_tokens=self.asking.max_new_tokens,
            eos_token_id=stops or None,
            pad_token_id=pad,
            return_dict_in_generate=True,
            output_logits=True,
            output_hidden_states=True,
        )
        output = model.generate(
            input_ids=ids.to(model.device), attention_mask=mask.to(model.device), generation_config=settings
        )
        hidden = output.hidden_states if self._causal else output.decoder_hidden_states
        states = torch.stack([torch.stack([at[:, -1] for at in kept_depths(step)], 1) for step in hidden], 2)
        traces = []
        for row, tokens in enumerate(output.sequences[:, -len(output.logits) :].cpu()):
            stopped = torch.isin(tokens, torch.tensor(stops, dtype=torch.long)).nonzero()
            steps = int(stopped[0]) + 1 if len(stopped) else len(tokens)
            logits = torch.stack([step[row] for step in output.logits[:steps]]).float().cpu()
            own, candidates = states[row, :, :steps].float(), rivals(logits, tokens[:steps])
            traces.append(
                {
                    "candidates": candidates,
                    "log_probs": condense(logits, candidates),
                    "entropy": torch.special.entr(logits.softmax(-1)).sum(-1),
                    "finished": torch.tensor(len(stopped) > 0),
                    "states": compact(own[-1]),
                    "layers": compact(torch.stack([own[:, 0], own[:, -1], own.mean(1)], 1)),
                }
            )
        return traces

    def _stops(self, model: Any) -> list[int]:
        declared = model.generation_config.eos_token_id
        ends = [*(declared if isinstance(declared, list) else [declared]), self.tokenizer.eos_token_id]
        return sorted({token for token in ends if token is not None} | set(self._line_ends))

    def answer(self, question: Question, prompt: Prompt, trace: Trace) -> Answer:
        text = self.tokenizer.decode(trace["candidates"][:, 0], skip_special_tokens=True)
        text = (text.split("\n")[0] if self._line_ends else text).strip()
        if self.asking.allow_null and words(text) == [_NULL]:
            text = ""
        return Answer(
            text,
            float(trace["log_probs"][:, 0].mean()),
            trace["candidates"],
            Steps(trace["log_probs"][None], trace["states"][None]),
            _summaries(question, text, trace),
            trace["layers"],
            prompt.truncated,
        )

    def replay(self, model: Any, prompt: Prompt, choices: Tensor) -> tuple[Tensor, Tensor]:
        if self._causal:
            inputs = {"input_ids": torch.cat([prompt.ids, choices[:-1]])}
        else:
            start = model.generation_config.decoder_start_token_id
            start = model.generation_config.bos_token_id if start is None else start
            forced = torch.cat([torch.tensor([start]), choices[:-1]])
            inputs = {"input_ids": prompt.ids, "decoder_input_ids": forced}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        Family(model).choose_attention(len(inputs["input_ids"]))
        can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
        output = model(
            **{name: ids[None].to(model.device) for name, ids in inputs.items()},
            **({"logits_to_keep": len(choices)} if can_skip else {}),
            output_hidden_states=True,
            use_cache=False,
            return_dict=True,
        )
        hidden = output.hidden_states if self._causal else output.decoder_hidden_states
        return output.logits[0, -len(choices) :].float().cpu(), hidden[-1][0, -len(choices) :]


def _summaries(question: Question, text: str, trace: Trace) -> dict[str, float]:
    chosen, entropy = trace["log_probs"][:, 0], trace["entropy"]
    said, asked, passage = words(text), set(words(question.text)), words(question.context)
    return {
        "total": -math.log1p(-min(float(chosen.sum()), 0)),
        "weakest": float(chosen.min()),
        "first": float(chosen[0]),
        "last": float(chosen[-1]),
        "least-margin": math.asinh((chosen - trace["log_probs"][:, 1]).min()),
        "mean-entropy": float(entropy.mean()),
        "most-entropy": float(entropy.max()),
        "answer-length": math.log(len(chosen)),
        "finished": float(trace["finished"]),
        "is-null": float(not text),
        "quotes-passage": float(bool(said) and holds(passage, said)),
        "words-in-passage": len(set(said) & set(passage)) / max(len(set(said)), 1),
        "repeats-question": sum(word in asked for word in said) / max(len(said), 1),
    }
