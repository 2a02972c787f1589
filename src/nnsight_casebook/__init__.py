"""Exact, fast causal analysis for nnsight models."""

from .errors import CasebookError

__all__ = ["CasebookError"]
