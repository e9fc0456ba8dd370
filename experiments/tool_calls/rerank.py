"""`foresay calls rerank`: a better call out of a greedy one and several samples."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from ...calls.call import Call
from ...calls.items import Item, Progress
from ...calls.parsing import field_spans, parse_call
from ...calls.rebuild import STRATEGIES, Candidate, rebuild
from ...calls.tools import Tool, is_valid
from ...common.errors import InputError, did_you_mean
from ...common.outputs import check_output, writing_output
from ...config.loading import Overrides
from ...config.runs import open_run
from ...config.settings import Settings
from ...estimators.fields import FIELD_SCORES, LOGPROB_SCORES, FieldScore
from ...estimators.store import ESTIMATOR, save_estimator
from ...evaluation.report.section import Section
from ...evaluation.result import as_json
from ...policy.exchange import Answerer
from ...policy.recorder import Recorder
from ...rollouts.session import Session, open_session
from .analysis import Compared, FieldRanking, exact_match
from .labelled import LabelledCall, fit_on_fields, judge_fields, shuffled_requests
from .pools import Pools

GREEDY, FIRST_VALID, POOL_BEST = "greedy", "first valid", "pool's best"
_FOLDS = 5
_CALLS = "file of chosen calls"


@dataclass(frozen=True)
class Reranking:
    chosen: str  # `SCORE/STRATEGY`, or the first valid call if no reranker beat that
    cross_validated: Mapping[str, float]  # exact match on the validation requests
    exact_match: Compared | None  # None, like the next two, if the requests have no labels
    fields: FieldRanking | None
    greedy_fields: FieldRanking | None
    requests: int
    unreadable_calls: int
    lost_calls: int
    without_valid_call: int  # requests
    calls: str  # the file of chosen calls

    def to_json(self) -> dict[str, Any]:
        return as_json(self)

    def sections(self) -> list[Section]:
        judged = self.exact_match
        rows = {
            f"{name} *" if name == self.chosen else name: [
                f"{share:.3f}",
                *(judged.cells(name) if judged else ()),
            ]
            for name, share in self.cross_validated.items()
        }
        note = (
            f"* Chosen by cross-validation. {self.without_valid_call} of {self.requests} requests got no valid "
            f"call. Of their calls, {self.unreadable_calls} were unreadable and {self.lost_calls} lost."
        )
        header = ["cross-validated", *(["test", "less greedy"] if judged else [])]
        fields = {"Arguments of all calls": self.fields, "Arguments of the greedy calls": self.greedy_fields}
        tables = [ranking.section(title) for title, ranking in fields.items() if ranking]
        return [*tables, Section("Exact match", header, rows, note)]


@dataclass(frozen=True)
class _Pool:
    item: Item
    tools: tuple[Tool, ...]
    written: Sequence[LabelledCall]

    def choices(self, scores: Mapping[str, FieldScore]) -> dict[str, Call | None]:
        """What each baseline and reranker answers."""
        read = [(each, call) for each in self.written if (call := parse_call(each.action))]
        scored = [(each.signals, call) for each, call in read if each.signals.fields]
        chosen = {
            GREEDY: next((call for each, call in read if each.attempt == 0), None),
            FIRST_VALID: next((call for _, call in read if is_valid(call, self.tools)), None),
        }
        for name, score in scores.items():
            by_field = score.by_field([signals for signals, _ in scored])
            pool = [Candidate(call, fields) for (_, call), fields in zip(scored, by_field, strict=True)]
            chosen |= {f"{name}/{strategy}": rebuild(pool, self.tools, strategy) for strategy in STRATEGIES}
        return chosen

    def right(self, choices: Mapping[str, Call | None]) -> dict[str, bool]:
        marked = {name: Progress(self.item).after(call)[0].right for name, call in choices.items()}
        return marked | {POOL_BEST: any(each.marks.right for each in self.written)}


def rerank_calls(
    source: str | Path | Settings,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    samples: int = 8,
    scores: Sequence[str] = (),
    layers: Sequence[int] = (),
    split: str = "test",
    server: str | None = None,
) -> Reranking:
    """Choose a score and a strategy by cross-validation on the validation requests, and answer those of `split`.

    Args:
        source: A run, a checkpoint, or a preset, TOML file or settings for an untrained model.
        out: The folder for the pools, the chosen calls and the fitted scores. Pools already there are reused.
        overrides: Settings to change, by their dotted names.
        samples: How many calls to sample beside the greedy one.
        scores: The names of the scores to try. By default, all that the model or server allows.
        layers: The layers that the probes choose from. By default, the one two thirds up.
        split: `test` or `unlabelled`.
        server: The URL of an OpenAI-compatible endpoint that gives logprobs, to play in place of the local model.
    """
    run, out = open_run(source, overrides), Path(out)
    settings = run.settings
    names = list(dict.fromkeys(scores or (LOGPROB_SCORES if server else FIELD_SCORES)))
    _check(settings, samples, names, split, server)
    score_files = {name: out / "estimators" / f"call-{name}.safetensors" for name in names}
    for path in score_files.values():
        check_output(path, ESTIMATOR)
    check_output(out / "calls.jsonl", _CALLS)
    with open_session(run, "validation") as session:
        validation = Pools(settings, session.envs, "validation", settings.baselines.tasks)
        asked = Pools(settings, session.envs, split, settings.test.tasks if split == "test" else None)
        for item in (*validation.env.items.values(), *asked.env.items.values()):
            for tool in item.tools:
                tool.takes({})  # A broken schema shows now, and not after the pools are played.
        policy = _policy(session, names, layers, server)
        layers = policy.layers if isinstance(policy, Recorder) else ()
        seen = _play(validation, policy, out, samples, layers)
        cross_validated = _cross_validate(seen, names, settings.seed)
        pools = _play(asked, policy, out, samples, layers)

    chosen = max(
        (n for n in cross_validated if n not in (GREEDY, POOL_BEST)), key=cross_validated.__getitem__
    )
    fitted = fit_on_fields(_calls(seen), names, settings.seed)
    known = {"provenance": policy.provenance(), "tasks": tuple(pool.item.id for pool in seen)}
    for name, score in fitted.items():
        save_estimator(replace(score, **known), score_files[name])
    choices = [pool.choices(fitted) for pool in pools]
    with writing_output(out / "calls.jsonl", _CALLS) as draft, draft.open("w", encoding="utf-8") as file:
        for pool, answers in zip(pools, choices, strict=True):
            call = answers[chosen]
            file.write(json.dumps({"task_id": pool.item.id, "call": call and asdict(call)}) + "\n")

    labelled = [(pool, answers) for pool, answers in zip(pools, choices, strict=True) if pool.item.calls]
    right, calls = [pool.right(answers) for pool, answers in labelled], _calls([pool for pool, _ in labelled])
    by_name = {name: [each[name] for each in right] for name in cross_validated}
    return Reranking(
        chosen,
        cross_validated,
        exact_match(by_name, [pool.item.wording for pool, _ in labelled], GREEDY) if labelled else None,
        judge_fields(fitted, calls) if labelled else None,
        judge_fields(fitted, [call for call in calls if call.attempt == 0]) if labelled else None,
        requests=len(asked),
        unreadable_calls=sum(parse_call(call.action) is None for call in _calls(pools)),
        lost_calls=len(asked) * (samples + 1) - len(_calls(pools)),
        without_valid_call=len(asked) - sum(answers[FIRST_VALID] is not None for answers in choices),
        calls=str(out / "calls.jsonl"),
    )


def _cross_validate(pools: Sequence[_Pool], names: Sequence[str], seed: int) -> dict[str, float]:
    """Each request is answered with scores that were fitted without it."""
    requests, right = shuffled_requests((pool.item for pool in pools), seed), []
    for fold in (set(requests[start::_FOLDS]) for start in range(_FOLDS)):
        scores = fit_on_fields(_calls([pool for pool in pools if pool.item.wording not in fold]), names, seed)
        right += [pool.right(pool.choices(scores)) for pool in pools if pool.item.wording in fold]
    return {name: fmean(each[name] for each in right) for name in right[0]}


def _play(pools: Pools, policy: Answerer, out: Path, samples: int, layers: Sequence[int]) -> list[_Pool]:
    calls = pools.calls(policy, out / f"{pools.split.name}.jsonl", samples)
    if not any(call.signals.fields for call in calls):
        raise InputError(
            f"No {pools.split.name} reply holds a call with logprobs. Fine-tune the model first, raise "
            "sampling.reply_tokens, or use a server that gives logprobs. Then choose another --out."
        )
    if not set(layers) <= set(calls[0].signals.layers):
        raise InputError(f"The pools in {out} lack the hidden states of these layers. Choose another --out.")
    return [
        _Pool(pools.env.items[task_id], pools.env.offered(task_id), list(written))
        for task_id, written in groupby(calls, key=lambda call: call.item.id)
    ]


def _calls(pools: Sequence[_Pool]) -> list[LabelledCall]:
    return [call for pool in pools for call in pool.written]


def _policy(session: Session, names: Sequence[str], layers: Sequence[int], server: str | None) -> Answerer:
    if server:
        return session.connect(server, logprobs=True)
    kinds = ["fields", "logprobs"]
    if set(names) - set(LOGPROB_SCORES):
        kinds.append("hidden")
    return Recorder(session.load_policy(), kinds, layers, find_fields=field_spans)


def _check(settings: Settings, samples: int, names: Sequence[str], split: str, server: str | None) -> None:
    for name in set(names) - set(FIELD_SCORES):
        raise InputError(f"There is no score {name!r}. {did_you_mean(name, FIELD_SCORES)}")
    if server and set(names) - set(LOGPROB_SCORES):
        raise InputError(
            f"A server shows no hidden states. Choose --scores from: {', '.join(LOGPROB_SCORES)}."
        )
    if samples < 1 or settings.sampling.temperature == 0:
        raise InputError(
            "Reranking needs samples. Give 1 or more --samples, and a sampling.temperature above 0."
        )
    if split not in ("test", "unlabelled"):
        raise InputError(
            f"--split is {split!r}. Choose test or unlabelled, whose requests nothing is fitted on."
        )
