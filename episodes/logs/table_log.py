"""A table's columns as a log's rows."""

from dataclasses import replace

import polars as pl

from ..records import Provenance, ScoreKind
from .columns import SCORE_PREFIX, plain_name
from .log import LOST_SCHEMA, STATED, Log, guess_kind, refuse_reserved, score_column
from .outcomes import join_outcomes
from .table import StepTable
from .tasks import check_rows_are_attempts, find_tasks, note_other_name


def table_as_log(table: StepTable, outcomes: StepTable | None = None) -> Log:
    notes: list[str] = []
    lost = pl.DataFrame(schema=LOST_SCHEMA)
    if outcomes:
        table, lost = _with_outcomes(table, outcomes, notes)
    rows = _episodes(table, notes)
    scores = _other_scores(table, notes)
    kinds = {name: guess_kind(values) for name, values in scores.items()}
    if table.find("confidence") or (not scores and _may_hide_a_confidence(table)):
        confidence = table.need("confidence")
        note_other_name(table, "confidence", confidence, notes)
        scores = {STATED: confidence.confidences()} | scores
        kinds = {STATED: ScoreKind()} | kinds
    rows = rows.with_columns(values.alias(score_column(name)) for name, values in scores.items())
    return Log(table.source, rows, kinds, _provenances(table), lost, tuple(notes))


def _with_outcomes(table: StepTable, outcomes: StepTable, notes: list[str]) -> tuple[StepTable, pl.DataFrame]:
    """The rows that get an outcome, and the episodes that are lost for want of one."""
    step, withheld, by = table.find("step"), table.find("withheld"), table.names.by
    joined = join_outcomes(table, outcomes, notes, step.steps() if step else None)
    table = replace(table, names=table.names.within(table.header))
    if "task_id" in joined.columns:
        table = table.with_column("task_id", joined["task_id"])
    if step and not table.find("attempt"):
        table = table.with_column("attempt", joined["key"])
    task = table.find("task_id")
    joined = joined.with_columns(
        group=table.need(by).labels() if by else pl.lit(""),
        task_id=task.tidied().replace("", None) if task else pl.lit(None, pl.String),
        stopped=withheld.booleans(optional=True) if withheld else False,
    )
    # An episode that a gate stopped has no outcome to find.
    success = pl.coalesce("success", pl.when(pl.col("stopped").any().over("key")).then(False))
    joined = joined.with_columns(success)
    lost = joined.filter(pl.col("success").is_null(), "starts").select(*LOST_SCHEMA)
    table = table.with_column("success", joined["success"])
    return replace(table, rows=table.rows.filter(joined["success"].is_not_null())), lost


def _episodes(table: StepTable, notes: list[str]) -> pl.DataFrame:
    """Each row's place in its episode, and how that episode ended."""
    success, withheld, attempt, step = (
        table.need("success"),
        *map(table.find, ("withheld", "attempt", "step")),
    )
    stopped = withheld.booleans(optional=True) if withheld else False
    rows = table.rows.select(
        "line",
        group=table.need(table.names.by).labels() if table.names.by else pl.lit(""),
        success=success.booleans(optional=stopped),
        withheld=stopped,
        crashed=False,
        prompt_cut=False,
        reply_cut=False,
        tokens=tokens.counts() if (tokens := table.find("tokens")) else pl.lit(None, pl.UInt32),
    )
    if table.names.is_absent("task_id") and not step:
        attempt = None
    tasks = find_tasks(table, rows["group"], notes)
    if tasks is None and (attempt or step):
        table.need("task_id")
    rows = rows.with_columns(
        task_id=pl.lit(None, pl.String) if tasks is None else tasks,
        attempt=attempt.labels() if attempt else pl.lit("0"),
        step=step.steps() if step else pl.lit(0, pl.Int64),
    )
    for ours, column in (("attempt", attempt), ("step", step), ("success", success)):
        if column:
            note_other_name(table, ours, column, notes)
    if (
        tasks is not None
        and not attempt
        and not step
        and rows.select("group", "task_id").is_duplicated().any()
    ):
        check_rows_are_attempts(table, rows)
        rows = rows.with_columns(attempt=pl.int_range(pl.len()).over("group", "task_id").cast(pl.String))
        notes.append("There is no attempt or step column, so each row is taken as a whole attempt.")
    return rows


def _may_hide_a_confidence(table: StepTable) -> bool:
    """Whether a column that we don't know might be the confidence, under another name."""
    unknown = [name for name in table.header if plain_name(name) and not table.names.is_known(name)]
    return bool(unknown) and not table.names.is_absent("confidence")


def _other_scores(table: StepTable, notes: list[str]) -> dict[str, pl.Series]:
    """The columns named `score_...` and those asked for, with a note for each that is passed over."""
    scores, names = {}, table.names
    for name in table.header:
        if SCORE_PREFIX.match(name) and name not in (*names.scores, *names.given.values(), names.by):
            if (column := table.need(name)).has_numbers():
                scores[SCORE_PREFIX.sub("", name, count=1).lower()] = column.scores()
            else:
                notes.append(f"Column {name!r} holds no plain number, so it is not judged as a score.")
    scores |= {name: table.need(name).scores() for name in names.scores if name not in scores}
    refuse_reserved(scores, table.source)
    return scores


def _provenances(table: StepTable) -> tuple[Provenance, ...]:
    """A `prompt` that changes from row to row is each task's own text, and says nothing of the agent."""
    model, prompt = table.find("model"), table.find("prompt")
    models = model.text.unique().sort().to_list() if model else [""]
    shared_prompt = prompt.text[0] if prompt and prompt.text.n_unique() == 1 else ""
    return tuple(Provenance(name, shared_prompt) for name in models if name or shared_prompt)
