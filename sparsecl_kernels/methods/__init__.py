"""Methods over the layers, for your own model and training loop."""

from .bayesian import bayesian_
from .continual.base import Continual
from .continual.clnp import CLNP, CapacityError
from .continual.dendrites import Dendrites
from .continual.importance import EWC, MAS, SI
from .continual.rehearsal import Joint, Replay
from .continual.selfless import Selfless
from .continual.task_free import TaskFree
from .continual.temporal_memory import TemporalMemory
from .continual.ucb import UCB
from .continual.ucb_prune import UCBPrune
from .meta.anml import ANML
from .meta.episodes import Episode, Episodes
from .meta.few_shot import MAML, Reptile
from .meta.oml import OML
from .meta.online import OnlineClassifier
from .per_example.statistics import (
    gauss_newton_diagonal,
    gradient_norms,
    gradient_second_moment,
    gradient_variance,
)
from .pruning.corruptions import pgd, with_pixel_noise
from .pruning.dpf import DPF, cubic_density
from .pruning.early_bird import EarlyBird, mask_distance
from .pruning.k_winners import KWTA, k_wta_, sparse_cnn
from .pruning.l0 import clamp_gates_, expected_flops, export_l0, l0_, layerwise_l0_penalty
from .pruning.rewind import RewindPoint, prune_and_rewind_, pruning_rounds, retraining_rates
from .pruning.snip import orthogonal_init_, repair_isometry_, snip_
from .sparse_training.allocation import erk_, erk_densities
from .sparse_training.rigl import RigL
from .sparse_training.set import SET
from .supermasks.conversion import edge_popup_, piggyback_
from .supermasks.score_training import ScoreTrainer, warm_then_fall
from .supermasks.supsup import SupSup
from .supermasks.task_stream import TaskStream

__all__ = [
    "ANML",
    "CLNP",
    "DPF",
    "EWC",
    "KWTA",
    "MAML",
    "MAS",
    "OML",
    "SET",
    "SI",
    "UCB",
    "CapacityError",
    "Continual",
    "Dendrites",
    "EarlyBird",
    "Episode",
    "Episodes",
    "Joint",
    "OnlineClassifier",
    "Replay",
    "Reptile",
    "RewindPoint",
    "RigL",
    "ScoreTrainer",
    "Selfless",
    "SupSup",
    "TaskFree",
    "TaskStream",
    "TemporalMemory",
    "UCBPrune",
    "bayesian_",
    "clamp_gates_",
    "cubic_density",
    "edge_popup_",
    "erk_",
    "erk_densities",
    "expected_flops",
    "export_l0",
    "gauss_newton_diagonal",
    "gradient_norms",
    "gradient_second_moment",
    "gradient_variance",
    "k_wta_",
    "l0_",
    "layerwise_l0_penalty",
    "mask_distance",
    "orthogonal_init_",
    "pgd",
    "piggyback_",
    "prune_and_rewind_",
    "pruning_rounds",
    "repair_isometry_",
    "retraining_rates",
    "snip_",
    "sparse_cnn",
    "warm_then_fall",
    "with_pixel_noise",
]
