"""Random attributes, opsets and sizes give what ONNX Runtime gives."""

import pytest
from support.onnx_ops.draws import DRAWS, Source
from support.onnx_ops.one_node import DEVICES, assert_same

# Compiling is what takes the time, so the reference device sees more models.
MODELS = {"reference": 40, "cpu": 2}
REQUESTS = 3


def check(family, seed, device):
    """Odd seeds declare every size open and send several requests to one program."""
    count = REQUESTS if seed % 2 else 1
    calls = [DRAWS[family](Source(seed), Source(1000 * (seed + 1) + request)) for request in range(count)]
    program = calls[0].program(device, open_sizes=count > 1)
    for call in calls:
        assert_same(program.run(call.feeds).values(), call.expected(), call)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", DRAWS)
def test_random_calls(family, device):
    pytest.importorskip("onnxruntime")
    for seed in range(MODELS[device]):
        check(family, seed, device)
