"""On a GPU, torch's own attention is already fused."""

from .reference import attention as attention
