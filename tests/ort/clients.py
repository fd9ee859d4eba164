"""`clients.py ENGINE PACKAGE FILE...` uses a package as its README does, and prints what it found as JSON."""

import json
import sys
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


if __name__ == "__main__":
    engine, package, *paths = sys.argv[1:]
    if engine == "ferrule":
        from ferrule import ort

        ort.install()
    labels, scores = globals()[package](list(map(Path, paths)))
    used = sys.modules["onnxruntime"].InferenceSession.__module__
    print(json.dumps({"engine": used, "labels": labels, "scores": scores}))
