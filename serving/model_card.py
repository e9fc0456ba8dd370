"""An export's model card, and the calibration that it reports."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ..config.agent_config import AgentConfig
from ..episodes.records import Provenance
from ..evaluation.evaluate import evaluate
from ..evaluation.protocol import Estimates
from ..evaluation.report.labels import METRIC_LABELS, WINDOW_LABELS
from ..evaluation.resampling import Estimate
from ..evaluation.result import as_json
from ..gate.gate import Gate

FORMAT = 1
CALIBRATION, GATE = "calibration.json", "gate.json"
_SHOWN = ("brier", "ece", "mean_confidence", "auroc", "auroc_depth_matched", "unreadable")
_EXAMPLE = """import foresay

agent = foresay.Agent.load({name!r})
step = agent.act("What the agent sees.", ["one action", "another"])
print(step.action, step.confidence)"""


@dataclass(frozen=True)
class MeasuredCalibration:
    """Figures alone, with no text or path of the episodes."""

    provenance: Provenance
    counts: Mapping[str, int]
    success_rate: Estimate
    stated: Estimates  # It is empty if no confidence could be read.
    baselines: Mapping[str, Estimates]
    verdict: str

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}


def measure(episodes: Path, provenance: Provenance) -> MeasuredCalibration:
    result = evaluate(episodes)
    [run] = result.runs.values()
    counts = {name: getattr(run, name) for name in ("tasks", "episodes", "crashed", "lost", "withheld")}
    verdict = (
        result.verdicts["stated"].text if "stated" in result.verdicts else "No confidence could be read."
    )
    stated = result.estimators.get("stated", {})
    return MeasuredCalibration(provenance, counts, run.success_rate, stated, run.baselines, verdict)


def model_card(
    name: str, config: AgentConfig, hub_base: str | None, calibration: MeasuredCalibration, gate: Gate | None
) -> str:
    """The README of an export that is loaded as `name`. `hub_base` is its base model, if that is on the Hub."""
    metadata = ModelCardData(
        base_model=hub_base,
        library_name="foresay",
        pipeline_tag="text-generation",
        tags=["agent", "calibration"],
    )
    counts, played = calibration.counts, calibration.provenance
    example = _EXAMPLE.format(name=name)
    origin = _code(hub_base) if hub_base else "the model in `base-model/`"
    limits = f"at most {config.prompt.max_steps} steps, at temperature {config.sampling.temperature:g}"
    return f"""---
{metadata.to_yaml()}
---

# {_code(name)}

An agent that states, with each action, the chance that its whole episode ends in success. It was trained from
{origin}, whose licence applies, and exported by foresay {version("foresay")}.

## Use

{_code_block(example, "python")}

`foresay serve` makes it an OpenAI-style chat endpoint. The number holds only under the prompt and the decoding in
`agent.json`, which both of these use: {limits}, with these instructions.

{_code_block(config.prompt.instructions, "text")}

## Measured calibration

On {counts["episodes"]:,} episodes of {counts["tasks"]:,} tasks, from the {_code(played.split)} split of
{_code(played.env)}. Success: {calibration.success_rate}.
In {counts["crashed"]:,} episodes the environment broke, which counts as failure.
Left out: {counts["lost"]:,} lost episodes, and {counts["withheld"]:,} that a gate withheld.

{_table(calibration)}

{calibration.verdict}

Intervals are 95%, from resampling tasks. "Depth alone" knows only the step's number, and "constant" only the
success rate. `{CALIBRATION}` has every figure. On other kinds of task, measure it again before relying on it.
{_gate_section(gate) if gate else ""}"""


def _table(calibration: MeasuredCalibration) -> str:
    if not calibration.stated:
        return ""
    columns = {label: calibration.stated[window] for window, label in WINDOW_LABELS.items()}
    columns |= {"depth alone": calibration.baselines["depth"]["all"]}
    columns |= {"constant": calibration.baselines["constant"]["all"]}
    rows = [["", *columns], ["---"] * (1 + len(columns))]
    for metric in _SHOWN:
        cells = (f"{figures[metric]}" if metric in figures else "" for figures in columns.values())
        rows.append([METRIC_LABELS[metric], *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _gate_section(gate: Gate) -> str:
    return f"""
## Gate

`{GATE}` acts on the score {_code(gate.score)}. {gate.promise()} Give its path to `Agent.load` as `gate`:
`agent.conversation.handoff` then says whether the last action should be held back.
"""


def _code(text: str) -> str:
    """Inline code, in which any text stays text."""
    return f"`{' '.join(text.replace('`', chr(39)).split())}`"


def _code_block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
