"""Learners for the prequential loop: the protocol, the peers and the package's own model."""

from tfmcache.evaluation.learners.protocol import Learner, Replayer, Task

__all__ = ["Learner", "Replayer", "Task"]
