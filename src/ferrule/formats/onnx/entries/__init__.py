"""The importer's entries, a module for each family of ops. A module is imported when a model has one of its ops.

The default domain is at the top, other domains are in `contrib` and `ml`, and shared helpers are in `common`.
"""

# For each domain, the ops that each module registers. All versions of an op are in one module.
_OPS = {
    "": {
        "activations": """Celu Elu Gelu HardSigmoid HardSwish Hardmax LeakyRelu LogSoftmax Mish PRelu Selu Shrink
            Softmax Softplus Softsign Swish ThresholdedRelu""",
        "arithmetic": """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
            BitwiseXor Ceil Clip Cos Cosh Div Equal Erf Exp Expm1 Floor Greater GreaterOrEqual IsInf IsNaN Less
            LessOrEqual Log Log1p Max Mean Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt
            Sub Sum Tan Tanh Where Xor""",
        "attention": "Attention CausalConvWithState GeGLU GroupedMatMul RotaryEmbedding SwiGLU",
        "casts": "BitCast Cast CastLike",
        "containers": """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct
            SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence""",
        "contrib.fused": "SimplifiedLayerNormalization",
        "contrib.gguf": "DequantizePacked",
        "control": "If Loop Scan",
        "convolution": "Conv ConvTranspose",
        "detection": "MaxRoiPool NonMaxSuppression RoiAlign",
        "einsum": "Einsum",
        "experimental": "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh",
        "indexing": """Compress Gather GatherElements GatherND NonZero OneHot ReverseSequence Scatter ScatterElements
            ScatterND TensorScatter TopK Trilu""",
        "linear_attention": "LinearAttention",
        "losses": "Dropout NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        "movement": "Concat DepthToSpace Expand Flatten Reshape SpaceToDepth Squeeze Tile Transpose Unsqueeze",
        "norms": """BatchNormalization GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization
            MeanVarianceNormalization RMSNormalization""",
        "packing": "Pack Unpack",
        "pooling": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool MaxUnpool",
        "products": "Det Gemm MatMul",
        "quantized": """ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul
            QuantizeLinear""",
        "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "recurrent": "GRU LSTM RNN",
        "reductions": """ArgMax ArgMin CumProd CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
            ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        "resize": "Resize Upsample",
        "sampling": "AffineGrid Col2Im DeformConv GridSample",
        "signal": "BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT",
        "slicing": "CenterCropPad Pad Slice Split",
        "sources": "Constant ConstantOfShape EyeLike Identity MemcpyFromHost MemcpyToHost Range Shape Size",
        "text": "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
        "unique": "Unique",
    },
    "ai.onnx.ml": {
        "ml.features": """ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer
            Imputer LabelEncoder Normalizer OneHotEncoder Scaler ZipMap""",
        "ml.linear": "LinearClassifier LinearRegressor SVMClassifier SVMRegressor",
        "ml.trees": "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    },
    "ai.onnx.preview.training": {
        "ml.optimizers": "Adagrad Adam Momentum",
    },
    "com.microsoft": {
        "contrib.attention": "Attention GroupQueryAttention MultiHeadAttention QAttention RotaryEmbedding",
        "contrib.bnb4": "MatMulBnb4",
        "contrib.converted": """CDist ConvTransposeWithDynamicPads CropAndResize ExpandDims GatherND GridSample
            MatMulInteger16 NhwcConv NhwcMaxPool Pad Range Trilu UnfoldTensor Unique""",
        "contrib.decoders": "DecoderMaskedMultiHeadAttention MRotaryEmbedding SparseAttention",
        "contrib.experts": "MoE QMoE",
        "contrib.fused": """BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm
            FusedMatMul Gelu GemmFastGelu GroupNorm QEmbedLayerNormalization QuickGelu SimplifiedLayerNormalization
            SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul""",
        "contrib.gated": "CausalConvWithState GatedAdd GatedDeltaNet GatedRMSNorm LinearAttention LinearAttentionGate",
        "contrib.hashing": "MurmurHash3",
        "contrib.inverse": "Inverse",
        "contrib.quantized": """DynamicQuantizeMatMul GatherBlockQuantized MatMulIntegerToFloat MatMulNBits QGemm
            QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
            QLinearSigmoid QLinearSoftmax QLinearWhere""",
        "quantized": "DequantizeLinear QLinearConv QuantizeLinear",
        "recurrent": "DynamicQuantizeLSTM",
        "text": "Tokenizer",
    },
}

MODULES = {
    (domain, name): f"{__name__}.{module}"
    for domain, modules in _OPS.items()
    for module, names in modules.items()
    for name in names.split()
}
