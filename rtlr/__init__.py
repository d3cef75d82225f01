"""Exact real-time recurrent learning and backpropagation through time on any graph of layers.

The public names are those in `__all__`. The paths of submodules may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rtlr.agents.actor_critic import ActorCritic
from rtlr.agents.agent import Agent
from rtlr.agents.environments import Environment
from rtlr.agents.from_gymnax import Gymnax
from rtlr.agents.live import LiveAgent
from rtlr.agents.q_lambda import QLambda
from rtlr.agents.state import AgentState, Experience
from rtlr.agents.tasks import CartPole, MemoryChain, RepeatFirst
from rtlr.analysis.alignment import Alignment, compare_gradients
from rtlr.analysis.costs import Cost, Costs, costs
from rtlr.analysis.credit import credit_by_lag
from rtlr.analysis.verification import check_gradients
from rtlr.autodiff.pull_back import Route
from rtlr.autodiff.step import Step
from rtlr.export.learners import export_c
from rtlr.export.library import Exported
from rtlr.forecast.data.table_task import TableTask
from rtlr.forecast.model import Model
from rtlr.forecast.scaling import Scaling
from rtlr.learning.any_function import Online, online
from rtlr.learning.jacobians import jacobian
from rtlr.learning.offline.fit import FitResult, fit
from rtlr.learning.offline.gradients import value_and_grad
from rtlr.learning.offline.scores import score
from rtlr.learning.online.learner import Learner
from rtlr.learning.online.live import LiveLearner
from rtlr.learning.online.state import LearnerState, Output, Seen
from rtlr.methods.base import Lasting, Method, Schedule, Totals
from rtlr.methods.bptt import BPTT
from rtlr.methods.e_prop import EProp
from rtlr.methods.kernl import KeRNL
from rtlr.methods.kf_rtrl import KFRTRL
from rtlr.methods.layerwise_rtrl import LayerwiseRTRL
from rtlr.methods.low_rank_rtrl import LowRankRTRL
from rtlr.methods.rflo import RFLO
from rtlr.methods.rtrl import RTRL
from rtlr.methods.snap import SnAp
from rtlr.methods.synthetic_gradients import SyntheticGradients
from rtlr.methods.uoro import UORO
from rtlr.methods.wrapper import Wrapper
from rtlr.network.building.stack import Stack
from rtlr.network.connection import Connection, Dropout, sparse_init
from rtlr.network.layers.activations import ClippedLinear, Elliott
from rtlr.network.layers.base import Layer, Now
from rtlr.network.layers.convolution import Conv2D
from rtlr.network.layers.dense import Dense
from rtlr.network.layers.glu import GLU
from rtlr.network.layers.input import Input
from rtlr.network.layers.normalisation import BatchNorm, LayerNorm
from rtlr.network.layers.penalty import RatePenalty
from rtlr.network.layers.recurrent.cell import Cell
from rtlr.network.layers.recurrent.cfc import CfC
from rtlr.network.layers.recurrent.elstm import ELSTM
from rtlr.network.layers.recurrent.gated import GRU, LSTM
from rtlr.network.layers.recurrent.lru import LRU, RTU
from rtlr.network.layers.recurrent.min_gru import MinGRU
from rtlr.network.layers.recurrent.selective import GatedLinearAttention, SelectiveSSM
from rtlr.network.layers.recurrent.spiking import ALIF, LIF
from rtlr.network.layers.surrogate import Surrogate
from rtlr.network.network import Network
from rtlr.network.params import NetworkState, Params
from rtlr.optimizers.kalman import KalmanFilter
from rtlr.optimizers.levenberg_marquardt import LevenbergMarquardt
from rtlr.optimizers.obgd import ObGD
from rtlr.storage.checkpoints import load_state, save_state
from rtlr.tables.read import read_table
from rtlr.tasks.benchmarks import LaserTask, MackeyGlassTask, NARMA10Task
from rtlr.tasks.bit_copy import BitCopyTask
from rtlr.tasks.evidence import EvidenceTask
from rtlr.tasks.synthetic import AddTask, AnBnTask, AThenBTask, CopyTask, DelayedXORTask, MimicTask
from rtlr.tasks.task import Facts, Series, Task
from rtlr.tasks.text_task import TextTask

if TYPE_CHECKING:
    from rtlr.export.models import export_model
    from rtlr.forecast.predict import predict_file
    from rtlr.plots.alignment import plot_credit
    from rtlr.plots.diagram import plot_network
    from rtlr.plots.predictions import plot_predictions
    from rtlr.plots.raster import plot_raster
    from rtlr.plots.residuals import plot_residuals
    from rtlr.plots.sensitivities import plot_sensitivities
    from rtlr.runner.experiment import run_experiment
    from rtlr.runner.results.results import Results
    from rtlr.stream.command import run_stream
    from rtlr.stream.forecaster import Forecaster

# These need pandas or matplotlib, which are slow to import, so they load on first use.
_LATE = {
    "Forecaster": "rtlr.stream.forecaster",
    "export_model": "rtlr.export.models",
    "run_stream": "rtlr.stream.command",
    "plot_credit": "rtlr.plots.alignment",
    "plot_network": "rtlr.plots.diagram",
    "plot_predictions": "rtlr.plots.predictions",
    "plot_residuals": "rtlr.plots.residuals",
    "plot_raster": "rtlr.plots.raster",
    "plot_sensitivities": "rtlr.plots.sensitivities",
    "predict_file": "rtlr.forecast.predict",
    "run_experiment": "rtlr.runner.experiment",
    "Results": "rtlr.runner.results.results",
}

__all__ = [
    "ALIF",
    "BPTT",
    "ELSTM",
    "GLU",
    "GRU",
    "KFRTRL",
    "LIF",
    "LRU",
    "LSTM",
    "RFLO",
    "RTRL",
    "RTU",
    "UORO",
    "AThenBTask",
    "ActorCritic",
    "AddTask",
    "Agent",
    "AgentState",
    "Alignment",
    "AnBnTask",
    "BatchNorm",
    "BitCopyTask",
    "CartPole",
    "Cell",
    "CfC",
    "ClippedLinear",
    "Connection",
    "Conv2D",
    "CopyTask",
    "Cost",
    "Costs",
    "DelayedXORTask",
    "Dense",
    "Dropout",
    "EProp",
    "Elliott",
    "Environment",
    "EvidenceTask",
    "Experience",
    "Exported",
    "Facts",
    "FitResult",
    "Forecaster",
    "GatedLinearAttention",
    "Gymnax",
    "Input",
    "KalmanFilter",
    "KeRNL",
    "LaserTask",
    "Lasting",
    "Layer",
    "LayerNorm",
    "LayerwiseRTRL",
    "Learner",
    "LearnerState",
    "LevenbergMarquardt",
    "LiveAgent",
    "LiveLearner",
    "LowRankRTRL",
    "MackeyGlassTask",
    "MemoryChain",
    "Method",
    "MimicTask",
    "MinGRU",
    "Model",
    "NARMA10Task",
    "Network",
    "NetworkState",
    "Now",
    "ObGD",
    "Online",
    "Output",
    "Params",
    "QLambda",
    "RatePenalty",
    "RepeatFirst",
    "Results",
    "Route",
    "Scaling",
    "Schedule",
    "Seen",
    "SelectiveSSM",
    "Series",
    "SnAp",
    "Stack",
    "Step",
    "Surrogate",
    "SyntheticGradients",
    "TableTask",
    "Task",
    "TextTask",
    "Totals",
    "Wrapper",
    "check_gradients",
    "compare_gradients",
    "costs",
    "credit_by_lag",
    "export_c",
    "export_model",
    "fit",
    "jacobian",
    "load_state",
    "online",
    "plot_credit",
    "plot_network",
    "plot_predictions",
    "plot_raster",
    "plot_residuals",
    "plot_sensitivities",
    "predict_file",
    "read_table",
    "run_experiment",
    "run_stream",
    "save_state",
    "score",
    "sparse_init",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'rtlr' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)


def _diagram(net: Network) -> bytes:
    return __getattr__("plot_network")(net)._repr_png_()


# A notebook shows a network as its diagram, though a network does not know how it is drawn.
Network._repr_png_ = _diagram  # type: ignore[attr-defined]


def __dir__() -> list[str]:
    return list(__all__)
