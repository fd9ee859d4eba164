"""What a decoder's inputs and outputs are for, told from the names that exporters give them."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.compiler.interface import InputType, Interface
from ferrule.errors import UnsupportedError

# The inputs of a step, besides its caches. The first size of the empty `LENGTH` is the count of cached tokens.
TOKENS, PADDING, LENGTH = "tokens", "padding", "length"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"

TOKEN_NAMES, MASK_NAMES = ("input_ids", "decoder_input_ids"), ("attention_mask", "decoder_attention_mask")
KEPT_LOGITS_NAMES = ("num_logits_to_keep", "logits_to_keep")
POSITIONS, CACHE_POSITIONS, BRANCH = "position_ids", "cache_position", "use_cache_branch"
_KNOWN = {*TOKEN_NAMES, *MASK_NAMES, *KEPT_LOGITS_NAMES, POSITIONS, CACHE_POSITIONS, BRANCH, ENCODED, ENCODER_MASK}


class CacheGroup(NamedTuple):
    """Caches of one type. They are stacked in one buffer, so that a step's work in Python is the same at any depth."""

    name: str
    # The names of each cache's input and output.
    links: tuple[tuple[str, str], ...]
    dtype_name: str
    # Of one cache. An open size is "batch" or "length".
    shape: tuple[int | str, ...]
    # False for the keys and values of an encoder's result, which the first step writes.
    grows: bool

    def axis(self, size: str) -> int:
        """In the stack."""
        return 1 + self.shape.index(size)


def cache_groups(interface: Interface, heads: int | None, head_size: int | None) -> tuple[CacheGroup, ...]:
    """`heads` and `head_size` serve where the file leaves those open."""
    inputs, outputs = interface.inputs, set(interface.output_names)
    tokens = next((inputs[name].shape for name in TOKEN_NAMES if name in inputs), None)
    if tokens is None or len(tokens) != 2 or "logits" not in outputs:
        raise UnsupportedError(
            "the model is not a decoder: it needs the input 'input_ids', as [batch, tokens], and the output 'logits'"
        )
    found: dict[tuple[str, tuple[int | str, ...], bool], list[tuple[str, str]]] = {}
    for name, type in inputs.items():
        if name in _KNOWN or type.is_stored:
            continue
        if not name.startswith("past") or type.dtype_name is None:
            raise UnsupportedError(
                f"text generation cannot supply the decoder's input {name!r}; run the model with compile(state=...)"
            )
        grows = "encoder" not in name and "cross" not in name
        names = [name.replace("past_key_values", "present"), name.replace("past", "present")]
        output = next((each for each in names if each in outputs), names[-1] if "cross" in name else names[0])
        if grows and output not in outputs:
            raise UnsupportedError(f"the decoder takes the cache {name!r}, but has no output {output!r} to renew it")
        shape = _cache_shape(name, type, not isinstance(tokens[0], int), grows, heads, head_size)
        found.setdefault((type.dtype_name, shape, grows), []).append((name, output))
    if not any(grows for _, _, grows in found):
        raise UnsupportedError("the decoder takes no key/value cache; export it with one, as Optimum's *-with-past do")
    return tuple(CacheGroup(f"cache {n}", tuple(links), *key) for n, (key, links) in enumerate(found.items()))


def _cache_shape(
    name: str, type: InputType, has_batch: bool, grows: bool, heads: int | None, head_size: int | None
) -> tuple[int | str, ...]:
    shape: list[int | str | None] = [size if isinstance(size, int) else None for size in type.shape or ()]
    if len(shape) == 4 and shape[2] is None:
        shape[1], shape[3] = shape[1] or heads, shape[3] or head_size
    for role in ["batch", "length"] if has_batch else ["length"]:
        if None in shape:
            shape[shape.index(None)] = role
    if None in shape or (grows and "length" not in shape):
        raise UnsupportedError(
            f"the cache {name!r} is {type.text}, but only its batch and its count of tokens may be open, and that "
            "count must be; export the model so, and keep its config.json beside it"
        )
    return tuple(size for size in shape if size is not None)
