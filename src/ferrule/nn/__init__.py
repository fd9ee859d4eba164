"""Layers. A model is any function of graph values, and a layer makes its weights when it first meets an input."""

from ferrule.nn.activations import (
    add,
    concat,
    derivative,
    flatten,
    gaussian,
    gelu,
    leaky_relu,
    piecewise,
    relu,
    selu,
    sigmoid,
    softmax,
    swish,
    tanh,
)
from ferrule.nn.graphs import GraphBatch, GraphData, Graphs, Sequences
from ferrule.nn.imported import Imported
from ferrule.nn.initializers import Normal, VarianceScaling
from ferrule.nn.layers import BatchNorm, Dense, Dropout, Embedding, LayerNorm
from ferrule.nn.lora import LoRA
from ferrule.nn.messages import Duvenaud, Kipf, MessagePassing, max_vertices, mean_vertices, sum_vertices
from ferrule.nn.module import Module, Sequential
from ferrule.nn.sequences import GRU, LSTM, RNN, Attention
from ferrule.nn.spatial import AveragePool, Conv, DropBlock, MaxPool, Pad, Spectral
from ferrule.nn.variables import Variable, is_training

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Attention",
    "AveragePool",
    "BatchNorm",
    "Conv",
    "Dense",
    "DropBlock",
    "Dropout",
    "Duvenaud",
    "Embedding",
    "GraphBatch",
    "GraphData",
    "Graphs",
    "Imported",
    "Kipf",
    "LayerNorm",
    "LoRA",
    "MaxPool",
    "MessagePassing",
    "Module",
    "Normal",
    "Pad",
    "Sequences",
    "Sequential",
    "Spectral",
    "Variable",
    "VarianceScaling",
    "add",
    "concat",
    "derivative",
    "flatten",
    "gaussian",
    "gelu",
    "is_training",
    "leaky_relu",
    "max_vertices",
    "mean_vertices",
    "piecewise",
    "relu",
    "selu",
    "sigmoid",
    "softmax",
    "sum_vertices",
    "swish",
    "tanh",
]
