"""Methods over the layers, for your own model and training loop."""

from .conversion import edge_popup_, piggyback_
from .score_training import ScoreTrainer, warm_then_fall
from .supsup import SupSup
from .task_stream import TaskStream

__all__ = ["ScoreTrainer", "SupSup", "TaskStream", "edge_popup_", "piggyback_", "warm_then_fall"]
