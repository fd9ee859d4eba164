"""`clients.py ENGINE PACKAGE FILE...` uses a package as its README does, and prints what it found as JSON."""

import json
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np


def magika(files):
    from magika import Magika

    results = Magika().identify_paths(files)
    return [str(result.dl.label) for result in results], [result.score for result in results]


def rapidocr_onnxruntime(files):
    from rapidocr_onnxruntime import RapidOCR

    lines, _ = RapidOCR()(str(files[0]))
    return [(text, box) for box, text, _ in lines], [float(score) for _, _, score in lines]


def silero_vad(files):
    import torch
    from silero_vad import get_speech_timestamps, get_speech_timestamps_sequence, load_silero_vad

    with wave.open(str(files[0])) as file:
        recorded, samples = file.getframerate(), np.frombuffer(file.readframes(-1), np.int16) / 32768

    def audio(rate):
        times = np.arange(0, len(samples), recorded / rate)
        return torch.from_numpy(np.interp(times, np.arange(len(samples)), samples).astype(np.float32))

    segments, scores = [], []
    for rate, opset in ((16000, 16), (8000, 16), (16000, 15)):
        model = load_silero_vad(onnx=True, opset_version=opset)
        segments.append(get_speech_timestamps(audio(rate), model, sampling_rate=rate))
        scores += model.audio_forward(audio(rate), rate).ravel().tolist()
    model = load_silero_vad(sequence=True)
    segments.append(get_speech_timestamps_sequence(audio(16000), model))
    return segments, scores + model.audio_forward(audio(16000).numpy()).tolist()


MINILM, TEXTS = "Xenova/all-MiniLM-L6-v2", ["A compiler turns graphs into machine code.", "Rain again."]


def minilm():
    from huggingface_hub import hf_hub_download

    names = ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    return str(Path([hf_hub_download(MINILM, name) for name in names][-1]).parent)


def fastembed(files):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    return [], np.ravel(list(TextEmbedding(MINILM, specific_model_path=minilm()).embed(TEXTS))).tolist()


def sentence_transformers(files):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(minilm(), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return [], model.encode(TEXTS).ravel().tolist()


def optimum(files):
    """Exports a small decoder, generates with and without IO binding, and then from its optimised copy."""
    import torch
    from optimum.onnxruntime import AutoOptimizationConfig, ORTModelForCausalLM, ORTOptimizer
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder, prompt = Path(tempfile.mkdtemp(dir=files[0])), torch.tensor([[5, 9, 20, 7]])
    LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)).save_pretrained(folder / "torch")
    model = ORTModelForCausalLM.from_pretrained(folder / "torch", export=True)
    model.save_pretrained(folder / "onnx")
    ORTOptimizer.from_pretrained(model).optimize(AutoOptimizationConfig.O1(), folder / "optimised", file_suffix="")
    models = [model, ORTModelForCausalLM.from_pretrained(folder / "onnx", use_io_binding=True)]
    models.append(ORTModelForCausalLM.from_pretrained(folder / "optimised"))
    texts = [each.generate(prompt, max_new_tokens=6, do_sample=False).tolist() for each in models]
    return texts, model(prompt, torch.ones_like(prompt)).logits.ravel().tolist()


def speech():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")))
    (sentence,) = voice.synthesize("The train leaves in the morning.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return sentence.audio_float_array


def piper(files):
    sound = speech()
    return [len(sound)], [float(part.std()) for part in np.array_split(sound, 100)]


def onnx_asr(files):
    from onnx_asr import load_model
    from optimum.exporters.onnx import main_export

    if not (folder := files[0] / "whisper").exists():
        main_export("openai/whisper-tiny", folder, task="automatic-speech-recognition-with-past", do_validation=False)
    model = load_model("whisper", folder, providers=["CPUExecutionProvider"])
    return [model.recognize(speech(), sample_rate=22050, language="en")], []


if __name__ == "__main__":
    engine, package, *paths = sys.argv[1:]
    if engine == "ferrule":
        from ferrule import ort

        ort.install()
    labels, scores = globals()[package](list(map(Path, paths)))
    used = sys.modules["onnxruntime"].InferenceSession.__module__
    print(json.dumps({"engine": used, "labels": labels, "scores": scores}))
