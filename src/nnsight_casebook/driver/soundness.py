"""Checks of a task that take a run of the model."""

import numpy as np
import torch

from ..errors import CasebookError
from ..task import Task
from .experiment import Experiment
from .pairs import Pairs
from .settings import Settings
from .spelling import FAR_LIKELIER
from .subject import Subject


def spell(subject: Subject, task: Task) -> Pairs:
    """The task in the model's tokens, unless an answer looks as if it had lost its space."""
    pairs = Pairs(task, subject.speller)
    doubts = [
        (tuple(pairs.prompts[side][row].tolist()), spelt, f"Row {row}: {name}")
        for name, side, column in (("answer", "clean", pairs.answers), ("foil", "corrupt", pairs.foils))
        for row, spelt in enumerate(column)
        if spelt.spaced
    ]
    if doubts:
        prompts, spelts, _ = zip(*doubts, strict=True)
        readings = Task(prompts, prompts, [one.spaced for one in spelts], [one.tokens for one in spelts])
        odds = Experiment(subject, Pairs(readings, subject.speller), Settings()).clean
        if odds.max() > FAR_LIKELIER:
            raise subject.speller.ambiguity(*doubts[int(np.argmax(odds > FAR_LIKELIER))][1:])
    return pairs


def require_gap(experiment: Experiment) -> None:
    if experiment.gap > 0:
        return
    pairs = experiment.pairs
    if all(map(torch.equal, pairs.prompts["clean"], pairs.prompts["corrupt"])):
        cause = "The clean and corrupt prompts are the same: change what the answer depends on."
    elif pairs.answers == pairs.foils and experiment.metric.name == "logit_diff":
        cause = "The answer is the same as the foil: make the foil what the corrupt prompt leads to."
    elif experiment.gap < 0:
        cause = "Clean and corrupt may be swapped, or answer and foil; or the model can't do this task."
    else:
        cause = "The metric doesn't tell the prompts apart: check the answers, or try metric='logprob'."
    raise CasebookError(
        f"The gap is not positive, so there is nothing to recover: the mean {experiment.metric.name} is "
        f"{experiment.clean.mean():.4g} on the clean prompts and {experiment.corrupt.mean():.4g} on the "
        f"corrupt ones. {cause}"
    )
