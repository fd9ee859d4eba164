"""The token loop, and what users call."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np

from ferrule.compiler.options import Options
from ferrule.errors import FeedError, LimitError, UnsupportedError
from ferrule.generation.beams import beam_search
from ferrule.generation.cache import Cache
from ferrule.generation.folder import model_files, split_place
from ferrule.generation.model import Model
from ferrule.generation.prompts import feature_rows, padded, shared_length, token_rows
from ferrule.generation.sampling import constrain, sample
from ferrule.generation.settings import Configuration, Settings
from ferrule.generation.text import Tokenizer

DEFAULT_NEW_TOKENS = 1024
# One token alone costs about as much as this many in a prompt.
_TOKENS_A_STEP = 16

Place = str | os.PathLike[str]


class TextGenerator:
    """Generates with a decoder or an encoder-decoder model: a file, a folder, `OWNER/REPO` or `hf:OWNER/REPO/FILE`.

    `config` names the folder or repository that has the configuration and the tokenizer, if they are not with the
    model. The last sequence's cache is kept, so a prompt that continues it costs only what is new.
    """

    def __init__(
        self,
        model: Place,
        *,
        threads: int | None = None,
        device: Any = "cpu",
        precision: str = "full",
        config: Place | None = None,
    ) -> None:
        options, files = Options(device, threads, precision), model_files(model)
        folder = files.folder if config is None else split_place(config)[0]
        self._configuration = Configuration(folder)
        self._model = Model(files, self._configuration, options)
        self._tokenizer = cache(partial(Tokenizer, folder))
        # A stream takes the cache away while it runs, so two at once never share one.
        self._idle: list[Cache] = []
        self._counts = dict.fromkeys(["prompt_tokens", "reused_tokens", "new_tokens"], 0)

    @property
    def context_length(self) -> int | None:
        """The most tokens in a prompt and its answer together, if the configuration says."""
        return self._configuration.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer().template is not None

    @property
    def statistics(self) -> dict[str, int]:
        """This conversation's counts of tokens, and how many times the model's code has been built."""
        return self._counts | {"compilations": sum(program.compilations for program in self._model.programs)}

    def conversation(self) -> TextGenerator:
        """Another generator with the same code and weights, and a cache of its own."""
        other = copy.copy(self)
        other._idle, other._counts = [], dict.fromkeys(self._counts, 0)
        return other

    def tokens(
        self,
        ids: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        num_beams: int | None = None,
        decoder_prompt: Sequence[int] | None = None,
        **settings: Any,
    ) -> Iterator[Any]:
        """The numbers of the tokens that follow `ids`, up to and including the one that ends the text.

        For a batch of prompts it yields a list at each step, with None for those that have ended. What is not given
        comes from the model's configuration.
        """
        settings.update(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p)
        chosen = self._configuration.settings.for_call(settings | {"seed": seed, "num_beams": num_beams})
        model = self._model
        if chosen.num_beams > 1 and not model.takes_batches:
            raise UnsupportedError("beams need a decoder whose batch size is open; export it so, or give num_beams=1")
        if model.encoder is not None:
            rows, is_batch = self._encoder_rows(ids)
            prompt, languages = self._decoder_prompt(decoder_prompt)
            self._check_room(len(prompt))
            decode = partial(self._after_encoder, prompt=prompt, languages=languages, settings=chosen)
            inputs = model.encoder.source.interface.inputs
            may_pad = "attention_mask" in inputs
        elif decoder_prompt is not None:
            raise FeedError("decoder_prompt is for models with an encoder; put these tokens in the prompt")
        else:
            rows, is_batch = token_rows(ids, model.vocabulary_size)
            self._check_room(max(map(len, rows)))
            decode, may_pad = partial(self._continued, settings=chosen), model.pads_left
        random = np.random.default_rng(chosen.seed) if chosen.temperature else None
        if not is_batch:
            return (token for (token,) in decode(rows, random=random))
        if model.takes_batches and chosen.num_beams == 1 and (may_pad or len(set(map(len, rows))) == 1):
            return decode(rows, random=random)
        streams = [decode(rows[n : n + 1], random=random) for n in range(len(rows))]
        return ([row[0] if row else None for row in step] for step in zip_longest(*streams))

    def generate(self, text: Any, max_new_tokens: int | None = None, **settings: Any) -> Iterator[str]:
        """Pieces of the text that follows `text`, or that answers it after an encoder. Whisper takes features."""
        tokenizer = self._tokenizer()
        if self._features is None:
            return self._text(tokenizer.encode(text), max_new_tokens, settings)
        features, _ = self._encoder_rows(text)
        if len(features) != 1:
            raise FeedError(f"generate() takes one input, and got {len(features)}; pass a batch to tokens()")
        return self._text(features[0], max_new_tokens, settings)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], max_new_tokens: int | None = None, **settings: Any
    ) -> Iterator[str]:
        """Pieces of the assistant's answer to messages that each have a `role` and a `content`."""
        tokenizer = self._tokenizer()
        ids = tokenizer.encode(tokenizer.render(messages), add_special_tokens=False)
        return self._text(ids, max_new_tokens, settings, is_continuation=False)

    def _text(
        self, ids: Any, most: int | None, settings: dict[str, Any], is_continuation: bool = True
    ) -> Iterator[str]:
        tokens = self.tokens(ids, most, **settings)
        stops = self._configuration.settings.changed({"eos_token_id": settings.get("eos_token_id")}).eos_token_id
        before = ids if is_continuation and self._model.encoder is None else ()
        return self._tokenizer().stream((token for token in tokens if token not in stops), before)

    # Decoders

    def _continued(self, rows: list[list[int]], settings: Settings, random: Any) -> Iterator[list[int | None]]:
        if settings.max_new_tokens == 0:
            return
        tokens, mask = padded(rows, left=True)
        is_kept = len(rows) == 1 and settings.num_beams == 1
        cache = self._cache_for(rows[0]) if is_kept else self._model.new_cache((~mask).sum(1).tolist())
        self._counts["prompt_tokens"] += sum(map(len, rows))
        self._counts["reused_tokens"] += cache.length
        cache.tokens = rows[0]
        try:
            yield from self._decoded(
                cache, self._model.read(cache, tokens[:, cache.length :], {}), rows, settings, random
            )
        finally:
            if is_kept:
                self._idle[:] = [cache]

    def _cache_for(self, prompt: list[int]) -> Cache:
        """One that holds as much of the prompt as is worth keeping. Its last token is always read, for the logits."""
        try:
            cache = self._idle.pop()
        except IndexError:
            return self._model.new_cache([0])
        cache.length = min(cache.length, shared_length(cache.tokens, prompt), len(prompt) - 1)
        if self._model.first is not None and (len(prompt) - cache.length - 1) * _TOKENS_A_STEP > len(prompt):
            cache.length = 0
        return cache

    def _decoded(
        self, cache: Cache, logits: Any, rows: list[list[int]], settings: Settings, random: Any
    ) -> Iterator[list[int | None]]:
        """The tokens that follow `rows`, to which they are added."""
        room = None if self.context_length is None else self.context_length - cache.length
        wanted = settings.max_new_tokens or min(DEFAULT_NEW_TOKENS, room or DEFAULT_NEW_TOKENS)
        most, advance, stops, counts = (
            min(wanted, room or wanted),
            self._model.advance,
            settings.eos_token_id,
            self._counts,
        )
        if settings.num_beams > 1:
            answer = beam_search(advance, cache, logits, rows[0], most, settings)
            counts["new_tokens"] += len(answer)
            for token in answer:
                yield [token]
            is_cut_short = answer[-1] not in stops
        else:
            going, last = list(range(len(rows))), np.zeros((len(rows), 1), np.int64)
            for written in range(most):
                if written:
                    logits = advance(cache, last)
                step: list[int | None] = [None] * len(rows)
                for row in going:
                    constrain(scores := logits[row], rows[row], written, wanted, settings)
                    last[row, 0] = step[row] = token = sample(scores, settings, random)
                    rows[row].append(token)
                counts["new_tokens"] += len(going)
                going = [row for row in going if step[row] not in stops]
                yield step
                if not going:
                    break
            is_cut_short = bool(going)
        if is_cut_short and most < wanted:
            raise LimitError(
                f"the model's context of {self.context_length} tokens is full after {most} of {wanted} new ones; "
                "shorten the prompt, or ask for fewer"
            )

    def _check_room(self, length: int) -> None:
        if self.context_length is not None and length >= self.context_length:
            raise LimitError(
                f"the prompt has {length} tokens, but the model's context holds {self.context_length} with the answer; "
                "shorten the prompt"
            )

    # Encoders

    @property
    def _features(self) -> str | None:
        """The name of the encoder's input, if it does not take tokens."""
        inputs = self._model.encoder.source.interface.inputs if self._model.encoder else {}
        return None if "input_ids" in inputs else next(iter(inputs), None)

    def _encoder_rows(self, ids: Any) -> tuple[Any, bool]:
        assert self._model.encoder is not None
        if self._features is not None:
            type = self._model.encoder.source.interface.inputs[self._features]
            return feature_rows(ids, len(type.shape or ()), type.dtype)
        rows, is_batch = token_rows(ids, None)
        if self.context_length is not None and (length := max(map(len, rows))) > self.context_length:
            raise LimitError(f"the prompt has {length} tokens, but the encoder takes {self.context_length}; shorten it")
        return rows, is_batch

    def _decoder_prompt(self, given: Sequence[int] | None) -> tuple[Sequence[int | None], list[int]]:
        if given is None:
            return self._configuration.decoder_prompt()
        rows, is_batch = token_rows(given, self._model.vocabulary_size)
        if is_batch:
            raise FeedError("decoder_prompt must be one list of token numbers, with which every row starts")
        return rows[0], []

    def _after_encoder(
        self, rows: Any, prompt: Sequence[int | None], languages: list[int], settings: Settings, random: Any
    ) -> Iterator[list[int | None]]:
        if settings.max_new_tokens == 0:
            return
        model = self._model
        assert model.encoder is not None
        if self._features is None:
            (tokens, mask), inputs = padded(rows, left=False), model.encoder.source.interface.inputs
            given = {"input_ids": tokens, "attention_mask": mask}
            encoded = model.encode(
                {name: x.astype(inputs[name].dtype) for name, x in given.items() if name in inputs}, mask
            )
            self._counts["prompt_tokens"] += int(mask.sum())
        else:
            encoded = model.encode({self._features: rows}, None)
        tokens = np.array([[token or 0 for token in prompt]] * len(rows), np.int64)
        cache = model.new_cache([0] * len(rows))
        if None in prompt:
            logits = model.read(cache, tokens[:, : prompt.index(None)], encoded)
            tokens[:, cache.length] = np.array(languages)[logits[:, languages].argmax(1)]
        logits = model.read(cache, tokens[:, cache.length :], encoded)
        yield from self._decoded(cache, logits, tokens.tolist(), settings, random)
