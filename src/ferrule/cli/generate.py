"""`ferrule generate`."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ferrule.cli import display
from ferrule.cli.commands import Device, Threads, app
from ferrule.errors import LimitError, UnsupportedError

if TYPE_CHECKING:
    from ferrule.generation import TextGenerator

_MODEL = "A decoder's file or folder, OWNER/REPO, or hf:OWNER/REPO/FILE on the model hub."


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Without one, each line of input is a turn of a conversation."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message of the chat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=0, help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Sample from this share of the probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    num_beams: Annotated[int | None, typer.Option(min=1, help="Search with this many beams.")] = None,
    config: Annotated[
        str | None, typer.Option(help="The folder or repository of the configuration and tokenizer, if they are apart.")
    ] = None,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Annotated[str, typer.Option(help="full, or half to let products use bfloat16.")] = "full",
) -> None:
    """Answer a prompt with a language model, or hold a conversation."""
    from ferrule.generation import TextGenerator

    generator = TextGenerator(model, threads=threads, device=device, precision=precision, config=config)
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "num_beams": num_beams}
    settings.update(max_new_tokens=max_new_tokens, seed=seed)
    is_chat = generator.has_chat_template and not raw
    if system is not None and not is_chat:
        raise UnsupportedError("--system needs a chat template, and none is in use; put the text in the prompt")
    messages = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines() if prompt is None else [prompt]:
        asked = [*messages, {"role": "user", "content": line}]
        start = partial(generator.chat, asked, **settings) if is_chat else partial(generator.generate, line, **settings)
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(generator, start)}]
        except LimitError as error:
            if prompt is not None or not sys.stdin.isatty():
                raise
            display.failure(error)


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _answer(generator: "TextGenerator", start: Callable[[], Iterator[str]]) -> str:
    """Print the answer as it comes, and then its speed."""
    before, started, pieces, first = generator.statistics, time.perf_counter(), [], None
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for piece in start():
            first = first or (time.perf_counter(), generator.statistics["new_tokens"])
            pieces.append(piece)
            # A model's text must not reach the terminal as control codes.
            shown = "".join(
                display.plain_text(c) if c != "\t" and (c < " " or "\x7f" <= c < "\xa0") else c for c in piece
            )
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    ended, after = time.perf_counter(), generator.statistics
    prompt, reused, new = (after[name] - before[name] for name in ("prompt_tokens", "reused_tokens", "new_tokens"))
    if first is not None and (later := after["new_tokens"] - first[1]):
        read = f"{prompt - reused} prompt tokens at {(prompt - reused) / (first[0] - started):.0f} tokens a second"
        print(f"[{read}; {new} new at {later / (ended - first[0]):.1f} tokens a second]", file=sys.stderr)
    else:
        print(f"[{new} new tokens at {new / (ended - started):.1f} tokens a second, with the prompt]", file=sys.stderr)
    return "".join(pieces)
