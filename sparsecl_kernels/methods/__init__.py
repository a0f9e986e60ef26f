"""Methods over the layers, for your own model and training loop."""

from .anml import ANML
from .clnp import CLNP, CapacityError
from .continual import Continual
from .conversion import edge_popup_, piggyback_
from .corruptions import pgd, with_pixel_noise
from .dendrites import Dendrites
from .dpf import DPF, cubic_density
from .early_bird import EarlyBird, mask_distance
from .episodes import Episode, Episodes
from .importance import EWC, MAS, SI
from .joint import Joint
from .k_winners import KWTA, k_wta_, sparse_cnn
from .l0 import clamp_gates_, expected_flops, export_l0, layerwise_l0_penalty
from .oml import OML
from .online import OnlineClassifier
from .rewind import RewindPoint, prune_and_rewind_, pruning_rounds, retraining_rates
from .score_training import ScoreTrainer, warm_then_fall
from .selfless import Selfless
from .snip import orthogonal_init_, repair_isometry_, snip_
from .supsup import SupSup
from .task_stream import TaskStream
from .temporal_memory import TemporalMemory
from .ucb import UCB
from .ucb_prune import UCBPrune

__all__ = [
    "ANML",
    "CLNP",
    "DPF",
    "EWC",
    "KWTA",
    "MAS",
    "OML",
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
    "RewindPoint",
    "ScoreTrainer",
    "Selfless",
    "SupSup",
    "TaskStream",
    "TemporalMemory",
    "UCBPrune",
    "clamp_gates_",
    "cubic_density",
    "edge_popup_",
    "expected_flops",
    "export_l0",
    "k_wta_",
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
