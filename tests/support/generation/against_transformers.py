"""Compare TextGenerator's tokens with those of Transformers, on files that Optimum exports.

python tests/support/generation/against_transformers.py FOLDER [NAME ...]

Needs torch, transformers and optimum-onnx. The exports are kept in FOLDER. t5-small comes from the hub, and the other
models are small ones with seeded weights.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import ferrule

NEW = 24
TOKENS = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SMALL = TOKENS | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.3}
LAYERS = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
LAYERS |= TOKENS | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.3}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SMALL, num_key_value_heads=2)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=64, n_layer=2, n_head=4, initializer_range=0.3)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SMALL)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**LAYERS, no_repeat_ngram_size=3, min_length=6)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**LAYERS, decoder_start_token_id=1, begin_suppress_tokens=[2, 5], suppress_tokens=[7])
    ),
    "t5": lambda: hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small"),
}
SENTENCES = [
    "translate English to German: The house is wonderful, and the garden behind it is full of flowers.",
    "translate English to French: Good morning.",
    "summarize: The storm closed every road to the coast, and thousands of homes were left without power for days.",
]
SETTINGS = [{}, {"num_beams": 4}, {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}]
SETTINGS += [{"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}]


def prompts_for(name):
    rng = np.random.default_rng(0)
    if name == "t5":
        return hf.AutoTokenizer.from_pretrained("google-t5/t5-small")(SENTENCES)["input_ids"]
    if name == "whisper":
        return list(rng.standard_normal((2, 80, 3000), np.float32))
    return [rng.integers(3, 300, length).tolist() for length in (9, 1, 600)]


def expected(model, prompt, settings):
    """By the general loop, since Whisper's own also cuts audio into segments."""
    given = torch.tensor(np.array([prompt]))
    mask = {} if given.is_floating_point() else {"attention_mask": torch.ones_like(given)}
    found = hf.GenerationMixin.generate(model, given, **mask, max_new_tokens=NEW, do_sample=False, **settings)
    return found[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def compare(name, folder):
    torch.manual_seed(0)
    model, prompts = MODELS[name]().eval(), prompts_for(name)
    if not folder.exists():
        from optimum.exporters.onnx import onnx_export_from_model

        task = "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
        task = "automatic-speech-recognition" if name == "whisper" else task
        onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
        torch.manual_seed(0)
        model = MODELS[name]().eval()  # Exporting changes a model.
    generator = ferrule.TextGenerator(folder)
    compilations, right = generator.statistics["compilations"], True
    for settings in SETTINGS:
        wanted = [expected(model, prompt, settings) for prompt in prompts]
        alone = [list(generator.tokens(prompt, NEW, **settings)) for prompt in prompts]
        rows = zip(*generator.tokens(prompts, NEW, **settings), strict=True)
        together = [[token for token in row if token is not None] for row in rows]
        print(f"{name:8} alone: {alone == wanted}, as a batch: {together == wanted}  {settings}", flush=True)
        right &= alone == together == wanted
    print(f"{name:8} {generator.statistics['compilations'] - compilations} compilations after opening")
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    results = [compare(name, options.folder / name) for name in options.names]
    sys.exit(not all(results))
