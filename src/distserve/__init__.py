"""DistServe's interface, translated onto splitserve."""

from distserve.llm import OfflineLLM
from distserve.request import SamplingParams

__all__ = ["OfflineLLM", "SamplingParams"]
