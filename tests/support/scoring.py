import numpy as np

from pflash.compression.assets.loading import Assets, load_assets
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.scorer import Scorer
from pflash.models.model_file import ModelFile
from pflash.prompt.prompt import Prompt, Rendering
from pflash.runtime.cancellation import Cancellation
from support.prompts import by_default


def scorer_for(path, device, settings=None, spec=None):
    drafter, settings = ModelFile(path), settings or by_default(PFLASH_DRAFTER_SESSIONS="0")
    return Scorer(drafter, device, Assets(spec) if spec else load_assets(drafter, settings), settings)


def bare_prompt(tokens, turns=()):
    """One byte a token."""
    return Prompt(Rendering(b"x" * len(tokens), (), turns), np.asarray(tokens, np.int32), np.arange(len(tokens) + 1))


def scores_of(scorer, prompt, query, settings=None, cancellation=None):
    task = Task(prompt, query, np.zeros(len(prompt), bool), settings or by_default(), 0.5)
    return scorer.score(task, cancellation or Cancellation())
