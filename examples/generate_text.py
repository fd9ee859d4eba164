"""Answer a prompt with SmolLM2, whose key/value cache stays inside the program.

pip install -e ".[export]"
python benchmarks/export.py smollm2 smollm2.onnx
python examples/generate_text.py smollm2.onnx "Why is the sky blue?"
"""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ferrule


def generate(program: ferrule.Program, tokens: list[int], most: int) -> Iterator[int]:
    """The likeliest next token, again and again. The whole prompt goes in at once, and then one token a run."""
    seen = 0
    for _ in range(most):
        positions = np.arange(seen, seen := seen + len(tokens))
        feeds = {"input_ids": [tokens], "position_ids": positions[None], "attention_mask": np.ones((1, seen), np.int64)}
        tokens = [int(program.run(feeds)["logits"][0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    graph = ferrule.load(options.model)
    cache = {name.replace("present", "past_key_values"): name for name in graph.output_names if "present" in name}
    program = ferrule.compile(graph, state=cache)

    prompt = tokenizer.encode(f"<|im_start|>user\n{options.prompt}<|im_end|>\n<|im_start|>assistant\n").ids
    answer, shown, stamps = [], "", []
    for token in generate(program, prompt, options.tokens):
        stamps.append(time.perf_counter())
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may span two tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    if len(stamps) > 2:
        print(f"{1 / np.median(np.diff(stamps)):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
