"""Write a pretrained model from the Hugging Face hub as ONNX: `python benchmarks/export.py smollm2 smollm2.onnx`.

It needs the `export` extra.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

# A repository, the name of its input, and that input's shape.
ENCODERS = {
    "resnet50": ("microsoft/resnet-50", "pixel_values", (1, 3, 224, 224)),
    "vit": ("google/vit-base-patch16-224", "pixel_values", (1, 3, 224, 224)),
    "whisper_encoder": ("openai/whisper-tiny", "input_features", (1, 80, 3000)),
}
DETECTORS = {"detr": "facebook/detr-resnet-50"}
DECODERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Function(torch.nn.Module):
    """The exporter wants a module that owns the weights, and takes and returns plain tensors."""

    def __init__(self, model: torch.nn.Module, function) -> None:
        super().__init__()
        self.model, self.forward = model.eval(), function


def describe_encoder(name: str) -> tuple[Function, dict, dict, list[str]]:
    repository, input_name, shape = ENCODERS[name]
    kind = transformers.AutoModel if "whisper" in name else transformers.AutoModelForImageClassification
    model = kind.from_pretrained(repository, attn_implementation="eager")
    model = model.encoder if "whisper" in name else model
    return Function(model, lambda x: model(x)[0]), {input_name: torch.rand(shape)}, {}, ["output"]


class Suppression(torch.autograd.Function):
    """ONNX's op, as the exporters of detectors write it. While tracing, only its result's type matters."""

    @staticmethod
    def forward(_, boxes, scores):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        settings = (graph.op("Constant", value_t=torch.tensor([number])) for number in (100, 0.5, 0.001))
        return graph.op("NonMaxSuppression", boxes, scores, *settings, center_point_box_i=1)


def describe_detector(name: str) -> tuple[Function, dict, dict, list[str]]:
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETECTORS[name], attn_implementation="eager")

    def detect(pixels):
        found = model(pixels)
        scores = found.logits.softmax(-1)[..., :-1].transpose(1, 2)
        image, kind, box = Suppression.apply(found.pred_boxes, scores).unbind(1)
        return found.pred_boxes[image, box], scores[image, kind, box], kind

    return Function(model, detect), {"pixel_values": torch.rand(1, 3, 480, 640)}, {}, ["boxes", "scores", "classes"]


def describe_decoder(name: str) -> tuple[Function, dict, dict, list[str]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODERS[name], attn_implementation="eager").float()
    settings = model.config
    parts = [f"{layer}.{kind}" for layer in range(settings.num_hidden_layers) for kind in ("key", "value")]

    def step(input_ids, attention_mask, position_ids, *entries):
        cache = transformers.DynamicCache(config=settings)
        for layer, keys, values in zip(cache.layers, entries[::2], entries[1::2], strict=True):
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        # Written in tensor ops, so that the traced mask is right for every length.
        order = torch.ones_like(attention_mask).cumsum(1)
        hidden = (order[:, None, :] > order[:, -input_ids.shape[1] :, None]) | (attention_mask[:, None, :] == 0)
        mask = hidden[:, None] * torch.finfo(torch.float32).min
        logits = model(input_ids, mask, position_ids, cache).logits
        return logits, *(entry for layer in cache.layers for entry in (layer.keys, layer.values))

    inputs = {
        "input_ids": torch.tensor([[5, 6]]),
        "attention_mask": torch.ones(1, 6, dtype=torch.int64),
        "position_ids": torch.tensor([[4, 5]]),
    }
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    for part in parts:
        inputs[f"past_key_values.{part}"] = torch.zeros(1, settings.num_key_value_heads, 4, settings.head_dim)
        axes[f"past_key_values.{part}"] = {2: "past"}
    return Function(model, step), inputs, axes, ["logits", *(f"present.{part}" for part in parts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*ENCODERS, *DETECTORS, *DECODERS])
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    describe = describe_decoder if options.name in DECODERS else describe_encoder
    module, inputs, axes, outputs = (describe_detector if options.name in DETECTORS else describe)(options.name)
    with tempfile.TemporaryDirectory(dir=options.path.parent) as folder, torch.no_grad():
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            written := Path(folder, "model.onnx"),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} | axes.get(name, {}) for name in inputs},
            opset_version=17,
            dynamo=False,
        )
        written.replace(options.path)


if __name__ == "__main__":
    main()
