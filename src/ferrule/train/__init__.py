"""Training: forward, backward, clipping and update as one compiled graph, and the loop around it."""

from ferrule.nn.samples import take
from ferrule.train.batching import batches
from ferrule.train.history import EarlyStopping, History
from ferrule.train.inference import Predictor, evaluate, predict
from ferrule.train.loop import fit
from ferrule.train.losses import (
    binary_cross_entropy,
    categorical_cross_entropy,
    cross_entropy,
    huber,
    mae,
    mse,
    negative_log_likelihood,
)
from ferrule.train.metrics import accuracy, r2_score, score
from ferrule.train.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from ferrule.train.schedules import ExponentialDecay, InverseDecay, StepDecay
from ferrule.train.step import DivergenceError, Step

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "DivergenceError",
    "EarlyStopping",
    "ExponentialDecay",
    "History",
    "InverseDecay",
    "Predictor",
    "RMSprop",
    "Step",
    "StepDecay",
    "accuracy",
    "batches",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "cross_entropy",
    "evaluate",
    "fit",
    "huber",
    "mae",
    "mse",
    "negative_log_likelihood",
    "predict",
    "r2_score",
    "score",
    "take",
]
