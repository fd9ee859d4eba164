"""Text generation with SmolLM2-135M, beside llama.cpp and beside what the memory's bandwidth allows.

It needs the `benchmark` extra. The race also needs gguf, and llama-cpp-python built for this processor. ferrule's
quantised files have blocks of 32 at accuracy level 4, to match Q8_0 and Q4_0.
"""

import argparse
import ctypes
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import models
import numpy as np
from huggingface_hub import hf_hub_download
from workers import machine

import ferrule
from ferrule.tooling.profile import measure_peaks

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW, LONG_CONTEXT, ROUNDS = 512, 64, 4096, 5
# llama.cpp's names for the parts of a layer.
LAYER_PARTS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

Engine = Callable[[list[int]], Iterator[int]]


def made(name: str, make: Callable[[Path], None]) -> Path:
    if not (file := models.FOLDER / name).exists():
        models.FOLDER.mkdir(parents=True, exist_ok=True)
        make(unfinished := file.with_name(f"unfinished_{name}"))
        unfinished.replace(file)
    return file


def quantize_onnx(bits: int, file: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    settings = {"bits": bits, "block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    (quantizer := MatMulNBitsQuantizer(onnx.load(models.path("smollm2")), **settings)).process()
    onnx.save(quantizer.model.model, file)


def convert_to_gguf(config: dict, file: Path) -> None:
    """With no tokenizer, since the race passes token numbers."""
    import gguf
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("model.").removesuffix(".weight"): x.float().numpy() for name, x in stored.items()}
    writer, width = gguf.GGUFWriter(file, "llama"), config["hidden_size"] // config["num_attention_heads"]
    for key, name in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():
        writer.add_uint32(f"llama.{key}", config[name])
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", weights["embed_tokens"])
    writer.add_tensor("output_norm.weight", weights["norm"])
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs in LAYER_PARTS.items():
            matrix = weights[f"layers.{layer}.{ours}"]
            if theirs in ("attn_q", "attn_k"):  # Its rotary embedding pairs adjacent rows.
                head, place = np.divmod(np.arange(len(matrix)), width)
                matrix = matrix[head * width + place // 2 + place % 2 * (width // 2)]
            writer.add_tensor(f"blk.{layer}.{theirs}.weight", matrix)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def quantize_gguf(config: dict, kind: str, file: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    whole = made("smollm2_F32.gguf", partial(convert_to_gguf, config))
    if status := llama_cpp.llama_model_quantize(bytes(whole), bytes(file), ctypes.byref(options)):
        sys.exit(f"llama.cpp failed to quantise {whole}, with status {status}")


def llama_engines(config: dict, bits: int, threads: int) -> list[Engine]:
    """With each of its two attentions."""
    from llama_cpp import Llama

    kind = {16: "F16", 8: "Q8_0", 4: "Q4_0"}[bits]
    file = made(f"smollm2_{kind}.gguf", partial(quantize_gguf, config, kind))

    def stream(model: Llama, prompt: list[int]) -> Iterator[int]:
        model.reset()
        return model.generate(prompt, temp=0)

    options = {"n_ctx": 2 * PROMPT, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    return [partial(stream, Llama(str(file), flash_attn=flash, **options)) for flash in (False, True)]


def speeds(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Tokens a second while reading, and while writing."""
    time.sleep(0.3)  # The last engine's threads may still be spinning.
    start = time.perf_counter()
    next(stream := engine(prompt))
    read = time.perf_counter()
    written = len(list(islice(stream, NEW)))
    return len(prompt) / (read - start), written / (time.perf_counter() - read)


def bytes_a_token(config: dict, bits: int, context: int) -> float:
    """Each matrix once, with a float32 scale for each block, and the float32 cache."""
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    cached = 2 * config["num_key_value_heads"] * width // config["num_attention_heads"]
    weights = width * (layers * (2 * width + cached + 3 * config["intermediate_size"]) + config["vocab_size"])
    return weights * (bits / 8 + (4 / 32 if bits < 16 else 0)) + 4 * layers * cached * context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", nargs="+", type=int, choices=[16, 8, 4], default=[16, 8, 4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    config, rng = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text()), np.random.default_rng(0)
    bandwidth = measure_peaks(options.threads).bytes_a_second
    print(f"{machine(options.threads, 'ferrule')}; memory is read at {bandwidth / 1e9:.1f} GB/s\n")
    columns = ["Bits", "Prompt, tokens/s", "Lead", "New, tokens/s", "Lead", "Share of bandwidth"]
    columns += [f"Token at {LONG_CONTEXT:,}, ms", "Predicted, ms", "Excess"]
    print(f"| {' | '.join(columns)} |\n|{' ---: |' * len(columns)}")
    for bits in options.bits:
        name = f"smollm2_{bits}bit_level4.onnx"
        file = models.path("smollm2") if bits == 16 else made(name, partial(quantize_onnx, bits))
        generator = ferrule.TextGenerator(file, threads=options.threads)
        compilations = generator.statistics["compilations"]
        ours = partial(generator.tokens, max_new_tokens=NEW + 1, temperature=0, eos_token_id=[])
        engines = [ours, *([] if options.alone else llama_engines(config, bits, options.threads))]
        # Random prompts share no prefix, so each is read in full.
        prompts = rng.integers(1000, 9000, (ROUNDS, PROMPT)).tolist()
        (read, write), *peers = np.max([[speeds(engine, prompt) for engine in engines] for prompt in prompts], 0)
        leads = [f"{lead:.2f}" for lead in (read, write) / np.max(peers, 0)] if peers else ["", ""]
        share = write * bytes_a_token(config, bits, PROMPT + NEW // 2) / bandwidth
        long = rng.integers(1000, 9000, LONG_CONTEXT - NEW // 2).tolist()
        seconds = 1 / max(speeds(ours, long)[1] for _ in range(ROUNDS))
        predicted = bytes_a_token(config, bits, LONG_CONTEXT) / bandwidth
        cells = [str(bits), f"{read:.0f}", leads[0], f"{write:.1f}", leads[1], f"{share:.0%}"]
        cells += [f"{seconds * 1e3:.2f}", f"{predicted * 1e3:.2f}", f"{seconds / predicted - 1:+.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if generator.statistics["compilations"] != compilations:
            sys.exit("a token waited for the compiler")


if __name__ == "__main__":
    main()
