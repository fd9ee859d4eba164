"""Between text and tokens, by the model's tokenizer and chat template."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from ferrule.errors import FeedError, FerruleError, LimitError, MissingFileError, ModelError, UnsupportedError
from ferrule.generation.folder import Folder

MOST_PROMPT_CHARACTERS = 1 << 26
_NEEDS_EXTRA = "text needs the `text` extra; run: pip install tokenizers jinja2"
# Enough of a prompt for the tokenizer to know whether the answer starts with a space.
_CONTEXT_TOKENS = 8
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ImportError:
            raise UnsupportedError(_NEEDS_EXTRA) from None
        if (content := folder.text("tokenizer.json")) is None:
            raise MissingFileError(
                f"there is no tokenizer.json in {folder}; put it there, or name its folder or repository as the config"
            )
        try:
            # A prompt is never cut short or filled up, whatever the file asks for.
            described = json.loads(content) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(described))
            self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # Version 1 has this step.
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"tokenizer.json in {folder} cannot be read ({error}); fetch it again") from None
        self.folder, self.config = folder, folder.json("tokenizer_config.json")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise FeedError(f"a prompt must be a str, not {type(text).__name__}; pass token numbers to tokens()")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise FeedError(f"the prompt is not valid Unicode at character {surrogate.start()}; read it as UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces of text. A character that spans tokens comes whole, and special tokens are left out."""
        decode, start = self.tokenizer.decode, max(len(after) - _CONTEXT_TOKENS, 0)
        while start and (decode(list(after[start:])) or _PARTIAL).startswith(_PARTIAL):
            start -= 1
        context, pending = list(after[start:]), []
        shown = len(decode(context))
        for token in tokens:
            pending.append(token)
            if len(text := decode(context + pending)) > shown and not text.endswith(_PARTIAL):
                yield text[shown:]
                context, pending = pending, []
                shown = len(decode(context))
        if rest := decode(context + pending)[shown:]:
            yield rest

    @cached_property
    def template(self) -> str | None:
        found = self.folder.text("chat_template.jinja") or self.config.get("chat_template")
        if isinstance(found, list):
            named = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
            found = named.get("default")
        return found if isinstance(found, str) else None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt that asks for the assistant's next message."""
        is_list = isinstance(messages, list | tuple) and messages
        if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise FeedError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        if self.template is None:
            raise UnsupportedError(f"the model in {self.folder} has no chat template; use generate() with plain text")
        special = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        pieces, size = [], 0
        try:
            for piece in self._compiled.generate(messages=messages, add_generation_prompt=True, tools=None, **special):
                pieces.append(piece)
                if (size := size + len(piece)) > MOST_PROMPT_CHARACTERS:
                    raise LimitError(f"the chat's prompt passes {MOST_PROMPT_CHARACTERS:,} characters; shorten it")
        except FerruleError:
            raise
        except Exception as error:  # A template can meet any of Python's errors.
            raise ModelError(
                f"the chat template in {self.folder} failed ({type(error).__name__}: {error}); check the messages"
            ) from None
        return "".join(pieces)

    @cached_property
    def _compiled(self) -> Any:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise UnsupportedError(_NEEDS_EXTRA) from None
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
        # These tags only mark the assistant's words for training.
        return sandbox.from_string(
            re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self.template or "")
        )


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _now(format: str) -> str:
    return time.strftime(format)


def _refuse(reason: str) -> NoReturn:
    raise FeedError(f"the chat template refuses these messages: {reason}")
