"""A transformer's model, and the count of its fused ops."""

from __future__ import annotations

from onnx import ModelProto

from ferrule.ort.transformers.onnx_model import OnnxModel

_FUSED_OPS = """EmbedLayerNormalization Attention MultiHeadAttention Gelu FastGelu BiasGelu GemmFastGelu
LayerNormalization SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization RotaryEmbedding
QOrderedAttention QOrderedGelu QOrderedLayerNormalization QOrderedMatMul"""


class BertOnnxModel(OnnxModel):
    def __init__(self, model: ModelProto, num_heads: int = 0, hidden_size: int = 0) -> None:
        super().__init__(model)
        self.num_heads, self.hidden_size = num_heads, hidden_size

    def get_fused_operator_statistics(self) -> dict[str, int]:
        return {op_type: len(self.get_nodes_by_op_type(op_type)) for op_type in _FUSED_OPS.split()}
