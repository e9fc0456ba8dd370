"""Playing through the real pool and loop, with a policy that follows a script and needs no model."""

from foresay.config.compute import ComputeSettings
from foresay.config.env import EnvSettings
from foresay.episodes.records import Provenance, Step
from foresay.episodes.turns import Turn
from foresay.policy.exchange import Answer
from foresay.rollouts.env_pool import EnvPool
from foresay.rollouts.play import play_groups


class ScriptedPolicy:
    """Answers each request with `choose(request)`, and keeps the observations of each batch."""

    def __init__(self, choose):
        self.choose, self.batches = choose, []

    def answer(self, requests):
        self.batches.append([request.observation for request in requests])
        for index, request in enumerate(requests):
            step = Step(request.observation, self.choose(request), 0.5)
            yield index, Answer(step, Turn((), (), ()), request.context)

    def provenance(self, env="", split=""):
        return Provenance("scripted", "", env=env, split=split)


def saying(*actions):
    script = iter(actions)
    return lambda request: next(script)


def open_pool(env, **compute):
    return EnvPool(EnvSettings.model_validate(env), ComputeSettings(**{"workers": False} | compute))


def split_of_env(env, name="train"):
    with open_pool(env) as envs:
        return envs.split(name)


def played(env, policy, tasks=1, attempts=1, **compute):
    """The episodes of `tasks`, which are ids or a count. `policy` may be a function of the request."""
    policy = policy if isinstance(policy, ScriptedPolicy) else ScriptedPolicy(policy)
    with open_pool(env, **compute) as envs:
        split = envs.split("train")
        ids = split.task_ids[:tasks] if isinstance(tasks, int) else tasks
        groups = play_groups(policy, envs, split, [(task, (0, n)) for n, task in enumerate(ids)], attempts)
        return [episode for group in groups for episode in group.episodes]
