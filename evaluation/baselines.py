"""The baselines that a score has to beat: what can be predicted without reading the episode."""

import numpy as np

from .calibration import log_losses, squared_errors
from .protocol import AUROCS, Measures, Steps, in_each_window, measure_ranking
from .resampling import Bools, Floats, Ints


def measure_baselines(steps: Steps, scored: Bools | None = None) -> dict[str, dict[str, Measures]]:
    """Measures by baseline, window and metric. Give `scored` to take them on the same steps as a score."""
    length = np.zeros(int(steps.episode.max()) + 1)
    np.maximum.at(length, steps.episode, steps.step + 1.0)
    steps = steps if scored is None else steps[scored]
    length = length[steps.episode]

    def baseline(score: Floats, rate_by: Ints | None) -> dict[str, Measures]:
        """Ranks by `score`. As a probability, it is the data's own success rate in each `rate_by`."""

        def measure(rows: Bools) -> Measures:
            if not rows.any():
                return dict.fromkeys((*AUROCS, "brier", "log_loss"), "this window has no step")
            inside = steps[rows]
            ranking = measure_ranking(score[rows], inside, selection=False)
            if rate_by is None:
                return ranking | dict.fromkeys(("brier", "log_loss"), "it only ranks")
            group = rate_by[rows]
            chance = np.bincount(group, inside.success)[group] / np.bincount(group)[group]
            return ranking | {
                "brier": inside.draws.mean(squared_errors(chance, inside.success)),
                "log_loss": inside.draws.mean(log_losses(chance, inside.success)),
            }

        return in_each_window(steps, measure)

    return {
        "constant": baseline(np.zeros(len(length)), rate_by=np.zeros_like(steps.step)),
        "depth": baseline(-steps.step.astype(float), rate_by=steps.step),
        # Shorter episodes first, then earlier steps. No agent knows the length until the episode is over.
        "depth_with_length": baseline(-(length + steps.step / length), rate_by=None),
    }
