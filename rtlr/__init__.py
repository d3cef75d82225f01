"""Exact real-time recurrent learning and backpropagation through time on any graph of layers."""

from rtlr.methods.base import Method
from rtlr.methods.bptt import BPTT
from rtlr.methods.rtrl import RTRL
from rtlr.network.activations import ClippedLinear, Elliott
from rtlr.network.connection import Connection, Dropout
from rtlr.network.layers.base import Layer, Now
from rtlr.network.layers.dense import Dense
from rtlr.network.layers.input import Input
from rtlr.network.network import Network
from rtlr.network.params import NetworkState, Params
from rtlr.training.fit import FitResult, fit
from rtlr.training.gradients import value_and_grad
from rtlr.training.learner import Learner, LearnerState
