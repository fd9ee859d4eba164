"""How to generate: what the model's configuration says, and what a call changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from ferrule.errors import FeedError, ModelError
from ferrule.generation.folder import Folder


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _are_tokens(value: Any) -> bool:
    return isinstance(value, tuple) and all(map(_is_count, value))


_COUNT, _TOKENS = (_is_count, "a whole number from 0 up"), (_are_tokens, "a token's number, or a list of them")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: _is_number(x) and x >= 0, "a number from 0 up"),
    "top_p": (lambda x: _is_number(x) and 0 <= x <= 1, "a number from 0 to 1"),
    "num_beams": (lambda x: _is_count(x) and 1 <= x <= 1024, "a whole number from 1 to 1024"),
    "repetition_penalty": (lambda x: _is_number(x) and x > 0, "a number above 0"),
    "length_penalty": (lambda x: _is_number(x) and abs(x) <= 32, "a number from -32 to 32"),
    "early_stopping": (lambda x: x in (True, False, "never"), "True, False or 'never'"),
    **dict.fromkeys(["eos_token_id", "suppress_tokens", "begin_suppress_tokens"], _TOKENS),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], _TOKENS),
}


@dataclass(frozen=True)
class Settings:
    """Named as in Transformers' generation_config.json. A temperature of 0 takes the likeliest token."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    min_length: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    def changed(self, given: Mapping[str, Any]) -> Settings:
        """None leaves a setting as it is."""
        changes = {}
        for name, value in given.items():
            if name not in _NAMES:
                raise FeedError(f"there is no setting {name!r}; choose from {', '.join(_NAMES)}")
            if value is None:
                continue
            is_valid, wanted = rule = _RULES.get(name, _COUNT)
            if rule is _TOKENS:
                value = tuple(value) if isinstance(value, list | tuple) else (value,)
            if not is_valid(value):
                raise FeedError(f"{name} is {given[name]!r:.80}, and must be {wanted}")
            changes[name] = value
        return replace(self, **changes)

    def for_call(self, given: Mapping[str, Any]) -> Settings:
        settings = self.changed(given)
        if settings.num_beams > 1:
            if given.get("temperature"):
                raise FeedError("a beam search does not sample; leave out temperature, or give num_beams=1")
            return replace(settings, temperature=0.0)
        filters = given.get("top_k") or given.get("top_p") is not None
        if filters and given.get("temperature") is None and not settings.temperature:
            return replace(settings, temperature=1.0)
        return settings


_NAMES = [field.name for field in fields(Settings)]


class Configuration:
    """config.json, generation_config.json and genai_config.json as one. A model may have none of them."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        model, genai = folder.json("config.json"), folder.json("genai_config.json")
        parts = [_part(genai, "search"), _part(genai, "model"), _part(_part(genai, "model"), "decoder")]
        parts += [_part(model, "text_config"), model, folder.json("generation_config.json")]
        self.values = values = {name: value for part in parts for name, value in part.items() if value is not None}
        stated = {name: values.get(name) for name in _NAMES if name != "seed"}
        stated["temperature"] = values.get("temperature", 1.0) if values.get("do_sample") else 0.0
        stated["top_k"] = values.get("top_k", 50) if values.get("do_sample") else 0
        stated["top_p"] = values.get("top_p") if values.get("do_sample") else None
        try:
            self.settings = Settings().changed(stated)
        except FeedError as error:
            raise ModelError(f"in the configuration in {folder}, {error}") from None
        # T5 states n_positions too, but its positions are relative and have no end.
        limits = ["context_length", "max_target_positions", "max_position_embeddings", "max_seq_len"]
        self.context_length = self.count(*limits, *([] if values.get("is_encoder_decoder") else ["n_positions"]))
        heads, width = self.count("num_attention_heads", "n_head", "num_heads"), self.count("hidden_size", "n_embd")
        self.heads = self.count("num_key_value_heads") or heads
        self.head_size = self.count("head_size", "head_dim", "d_kv") or (width // heads if width and heads else None)

    def count(self, *names: str) -> int | None:
        """The first of these that is stated as a whole number."""
        return next((self.values[name] for name in names if _is_count(self.values.get(name))), None)

    def decoder_prompt(self) -> tuple[list[int | None], list[int]]:
        """How a decoder starts after an encoder. None stands for the likeliest of the languages that come with it."""
        if (start := self.count("decoder_start_token_id", "bos_token_id")) is None:
            raise ModelError(
                f"the configuration in {self.folder} has no decoder_start_token_id; add it, or pass decoder_prompt="
            )
        forced, languages = self.values.get("forced_decoder_ids", []), list(_part(self.values, "lang_to_id").values())
        is_valid = isinstance(forced, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in forced)
        if not is_valid or not all(_is_count(token) or (token is None and languages) for _, token in forced):
            raise ModelError(f"forced_decoder_ids in {self.folder} must list pairs of a position and a token")
        prompt = [start, *(token for _, token in forced)]
        if languages and not forced:
            prompt.append(None)
        if (plain := self.count("no_timestamps_token_id")) is not None and plain not in prompt:
            prompt.append(plain)
        return prompt, languages


def _part(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := values.get(name), dict) else {}
