"""What recording costs a rollout, and MICE's features against the plain way to get them.

python -m benchmarks.signals RUN
"""

import json
from statistics import median
from time import perf_counter

import numpy as np
import typer

from foresay.common.ranks import Ranks
from foresay.config.runs import open_run
from foresay.estimators.bertscore import load_encoder, with_similarities
from foresay.policy.loading import load_model, precision
from foresay.policy.recorder import Recorder
from foresay.rollouts.play import play_groups
from foresay.rollouts.session import open_session
from foresay.scripts.options import set_up_libraries
from tests.plain_mice import plain_bertscore, plain_lens


def main(run: str, tasks: int = 8, attempts: int = 4, repeats: int = 5) -> None:
    set_up_libraries()
    source, ranks = open_run(run), Ranks()
    settings, encoder = source.settings, source.settings.baselines.encoder
    with open_session(source, "validation") as session:
        envs, split, policy = session.envs, session.split, session.load_policy()

        def timed(kinds: list[str]) -> tuple[float, list]:
            recorder, began = Recorder(policy, kinds), perf_counter()
            chosen = session.choose_tasks(tasks)
            groups = list(play_groups(recorder if kinds else policy, envs, split, chosen, attempts))
            return perf_counter() - began, [attempt for group in groups for attempt in group.attempts]

        timed([])  # This starts the workers.
        rounds = [[timed(kinds)[0] for kinds in ([], ["logprobs", "hidden"])] for _ in range(repeats)]
        with_lens, played = timed(["logprobs", "lens"])

    bare = median(seconds for seconds, _ in rounds)
    load_encoder(encoder)
    began = perf_counter()
    ours = with_similarities([step for attempt in played for step in attempt.signals], encoder)
    fast = perf_counter() - began + with_lens - bare

    reference, began = load_model(settings.model, ranks.device), perf_counter()
    with precision(reference):
        lenses = [plain_lens(reference, policy, turn) for attempt in played for turn in attempt.turns]
    plain = [
        [plain_bertscore(text, s.action, encoder) for text in lens]
        for lens, s in zip(lenses, ours, strict=True)
    ]
    slow = perf_counter() - began
    gaps = np.abs(np.array(plain) - [step.similarities for step in ours])
    result = {
        "steps": len(ours),
        "rollout_seconds": bare,
        "with_logprobs_and_a_layer": median(recorded / alone for alone, recorded in rounds),
        "mice_seconds": {"foresay": fast, "plain": slow},
        "mice_speedup": slow / fast,
        "mice_features_equal": float((gaps < 1e-4).mean()),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    typer.run(main)
