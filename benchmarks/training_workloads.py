"""Three real workloads, each in ferrule and in PyTorch, with the same weights and the same batches.

Dropout is off in both, since an ONNX file has none. ferrule's process never imports PyTorch.
"""

import itertools
from collections.abc import Callable, Iterator

import models
import numpy as np

WORKLOADS = ("minilm", "resnet18", "lora")
RATE = {"minilm": 2e-5, "resnet18": 0.01, "lora": 1e-4}
MOMENTUM, RANK, ALPHA, CLASSES = 0.9, 8, 16, 1000
# SmolLM2-135M's layers and width, and the heads and depth of its cache.
LAYERS, WIDTH, CACHE_HEADS, DEPTH = 30, 576, 3, 64
# The channels and the stride of ResNet-18's blocks.
BLOCKS = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]


def batches(workload: str) -> Iterator[tuple]:
    random = np.random.default_rng(0)

    def batch() -> tuple:
        if workload == "minilm":
            mask = np.int64(np.arange(128) < random.integers(64, 129, (16, 1)))
            return (random.integers(1000, 30000, (16, 128)) * mask, mask), random.integers(0, 2, 16)
        if workload == "resnet18":
            return (random.standard_normal((16, 3, 224, 224), np.float32),), random.integers(0, CLASSES, 16)
        tokens = random.integers(200, 10000, (1, 257))
        return (tokens[:, :-1].copy(),), tokens[:, 1:].copy()

    return itertools.cycle([batch() for _ in range(3)])


def drawn(shape: tuple[int, ...], number: int, inputs: int) -> np.ndarray:
    """The first value of a weight that no file gives."""
    return np.random.default_rng(number).standard_normal(shape, np.float32) / np.float32(inputs**0.5)


def ferrule_step(workload: str, threads: int, dynamic: bool) -> Callable:
    from ferrule import train

    model = {"minilm": _ferrule_minilm, "resnet18": _ferrule_resnet, "lora": _ferrule_lora}[workload]()
    rate = RATE[workload]
    optimizer = train.SGD(rate, momentum=MOMENTUM) if workload == "resnet18" else train.AdamW(rate)
    return train.Step(model, train.cross_entropy, optimizer, threads=threads, dynamic=dynamic)


def _ferrule_minilm() -> Callable:
    import ferrule
    from ferrule import nn, ops

    body, head = nn.Imported(ferrule.load(models.path("minilm"))), nn.Variable(drawn((384, 2), 0, 384))

    def model(tokens, mask):
        states = body(input_ids=tokens, attention_mask=mask, token_type_ids=tokens * 0)
        shares = ops.cast(mask, "float32")[:, :, None]
        return (ops.reduce_sum(states * shares, 1) / ops.reduce_sum(shares, 1)) @ head()

    return model


def _ferrule_resnet() -> Callable:
    from ferrule import nn, ops

    numbers = itertools.count()

    def unit(inputs, width, window, stride):
        conv = nn.Conv(width, window, stride=stride, padding=window // 2, bias=False)
        conv.weight = nn.Variable(drawn((width, inputs, window, window), next(numbers), inputs * window**2))
        return nn.Sequential(conv, nn.BatchNorm())

    stem, blocks, inputs = unit(3, 64, 7, 2), [], 64
    for width, stride in BLOCKS:
        units = unit(inputs, width, 3, stride), unit(width, width, 3, 1)
        blocks.append((*units, unit(inputs, width, 1, stride) if stride > 1 else lambda x: x))
        inputs = width
    head, bias = nn.Variable(drawn((512, CLASSES), next(numbers), 512)), nn.Variable(np.zeros(CLASSES))

    def model(x):
        x = nn.MaxPool(3, stride=2, padding=1)(nn.relu(stem(x)))
        for first, second, shortcut in blocks:
            x = nn.relu(second(nn.relu(first(x))) + shortcut(x))
        return ops.reduce_mean(x, (2, 3)) @ head() + bias()

    return model


def _ferrule_lora() -> Callable:
    import ferrule
    from ferrule import nn, ops

    lora = nn.LoRA(["*.q_proj.weight", "*.v_proj.weight"], RANK, alpha=ALPHA)
    body = nn.Imported(ferrule.load(models.path("smollm2")), lora=lora, outputs="logits")
    for number, variable in enumerate(each for name, each in body.variables().items() if name.endswith("lora_A")):
        variable.value = drawn(variable.shape, number // 2, WIDTH)

    def model(tokens):
        batch, length = tokens.shape
        nothing = ops.full((batch, CACHE_HEADS, 0, DEPTH), 0, "float32")
        cache = {f"past_key_values.{layer}.{kind}": nothing for layer in range(LAYERS) for kind in ("key", "value")}
        positions = ops.broadcast_to(ops.iota(length), tokens.shape)
        return body(
            input_ids=tokens, attention_mask=ops.full(tokens.shape, 1, "int64"), position_ids=positions, **cache
        )

    return model


def torch_step(workload: str, threads: int, mode: str) -> Callable:
    """The mode "compile" compiles the model with its loss. The optimizer is PyTorch's fused one in both modes."""
    import torch

    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    model, weights = {"minilm": _torch_minilm, "resnet18": _torch_resnet, "lora": _torch_lora}[workload]()
    if workload == "resnet18":
        optimizer = torch.optim.SGD(weights, RATE[workload], MOMENTUM, fused=True)
    else:
        optimizer = torch.optim.AdamW(weights, RATE[workload], fused=True)

    def loss_of(labels, *inputs):
        return torch.nn.functional.cross_entropy(model(*inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of) if mode == "compile" else loss_of

    def step(inputs, labels) -> float:
        optimizer.zero_grad()
        loss = forward(*map(torch.from_numpy, (labels, *inputs)))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _parameter(array: np.ndarray):
    import torch

    return torch.nn.Parameter(torch.tensor(array, dtype=torch.float32))


def _torch_minilm() -> tuple[Callable, list]:
    import transformers

    body = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    head = _parameter(drawn((384, 2), 0, 384))

    def model(tokens, mask):
        shares = mask[:, :, None].float()
        return ((body(tokens, mask).last_hidden_state * shares).sum(1) / shares.sum(1)) @ head

    return model, [*body.eval().parameters(), head]


def _torch_resnet() -> tuple[Callable, list]:
    """Channels last, which is PyTorch's quicker layout on a CPU."""
    import torch
    from torch import nn

    numbers, units = itertools.count(), nn.ModuleList()

    def unit(inputs, width, window, stride):
        conv = nn.Conv2d(inputs, width, window, stride, window // 2, bias=False)
        conv.weight = _parameter(drawn((width, inputs, window, window), next(numbers), inputs * window**2))
        units.append(nn.Sequential(conv, nn.BatchNorm2d(width)).to(memory_format=torch.channels_last))
        return units[-1]

    stem, blocks, inputs = unit(3, 64, 7, 2), [], 64
    for width, stride in BLOCKS:
        pair = unit(inputs, width, 3, stride), unit(width, width, 3, 1)
        blocks.append((*pair, unit(inputs, width, 1, stride) if stride > 1 else nn.Identity()))
        inputs = width
    head, bias = _parameter(drawn((512, CLASSES), next(numbers), 512)), _parameter(np.zeros(CLASSES))

    def model(x):
        x = nn.functional.max_pool2d(stem(x.contiguous(memory_format=torch.channels_last)).relu_(), 3, 2, 1)
        for first, second, shortcut in blocks:
            x = (second(first(x).relu_()) + shortcut(x)).relu_()
        return x.mean((2, 3)) @ head + bias

    return model, [*units.parameters(), head, bias]


def _torch_lora() -> tuple[Callable, list]:
    import torch
    import transformers

    class Adapted(torch.nn.Module):
        def __init__(self, base, number):
            super().__init__()
            self.base, self.a = base, _parameter(drawn((WIDTH, RANK), number, WIDTH))
            self.b = _parameter(np.zeros((RANK, base.out_features)))

        def forward(self, x):
            return self.base(x) + (x @ self.a * (ALPHA / RANK)) @ self.b

    body = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    for number, layer in enumerate(body.eval().requires_grad_(False).model.layers):
        for name in ("q_proj", "v_proj"):
            setattr(layer.self_attn, name, Adapted(getattr(layer.self_attn, name), number))
    weights = [weight for weight in body.parameters() if weight.requires_grad]
    return lambda tokens: body(tokens, use_cache=False).logits, weights
