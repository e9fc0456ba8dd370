"""Logs that other tools wrote: Inspect, OpenAI's and Anthropic's APIs, ATIF and Harbor, and OpenTelemetry."""

import copy
import json
import random
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import StatusCode

from foresay import InputError
from foresay.common.sources import zipfile
from foresay.episodes.read import read_log, read_texts, read_whole_episodes
from foresay.episodes.records import Episode

ROOT = Path(__file__).parents[2]
LOGS = ROOT / "examples/logs"
OUTCOMES = LOGS / "outcomes.csv"
MATCH = {"success": "match"}


def records_of(name):
    text = (LOGS / name).read_text()
    return [json.loads(text)] if name.endswith(".json") else list(map(json.loads, text.splitlines()))


@pytest.fixture
def save(tmp_path):
    def save(*records):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path / "log.jsonl"

    return save


def played(path, **options):
    """Each episode that has an outcome: its task, that outcome, and its steps."""
    episodes = (each for each in read_whole_episodes(path, **options) if isinstance(each, Episode))
    return [
        (
            each.task_id,
            each.success,
            [(step.observation, step.action, step.confidence) for step in each.steps],
        )
        for each in episodes
    ]


def confidences(path, **options):
    return [[step[2] for step in steps] for _, _, steps in played(path, **options)]


@pytest.mark.parametrize("name", ["responses.jsonl", "atif.jsonl", "spans.jsonl"])
def test_the_same_episodes_read_the_same_in_every_format(name):
    expected = played(LOGS / "anthropic.jsonl")
    steps = [("7+8", '<conf>60</conf>\nadd({"sum": "7+8"})', 0.6), ("16", "16 <conf>30</conf>", 0.3)]
    assert expected[2] == ("sum-7-8", False, steps)
    assert played(LOGS / name, outcomes=OUTCOMES) == expected
    log = read_log(LOGS / name, outcomes=OUTCOMES)
    assert [each.model for each in log.provenances] == ["my-model"]
    assert [len(texts) for texts in read_texts(LOGS / name, set(log.rows["line"])).values()] == [2] * 6
    with pytest.raises(InputError, match=r"holds no outcome.*--outcomes FILE"):
        read_log(LOGS / name)


@pytest.mark.parametrize("name", ["sums.eval", "sums.json"])
@pytest.mark.parametrize("scorer", ["match", "includes"])
def test_an_inspect_log_gives_inspects_own_accuracy(name, scorer):
    log = read_log(LOGS / name, columns={"success": scorer})
    [result] = [each for each in records_of("sums.json")[0]["results"]["scores"] if each["name"] == scorer]
    assert log.success[log.starts].mean() == pytest.approx(result["metrics"]["accuracy"]["value"])
    assert log.rows.filter(task_id="easy").select("attempt", "score:stated").rows() == [
        (epoch, stated) for epoch in "12" for stated in (0.8, 0.95)
    ]
    assert log.lost["task_id"].to_list() == ["broken"] * 2
    assert log.rows.filter(reply_cut=True).select("task_id", "step").rows() == [("unknown", 1)] * 2


def test_inspects_worked_examples_and_tool_errors_are_observations():
    steps = {task: steps for task, _, steps in played(LOGS / "sums.eval", columns=MATCH)}
    assert steps["easy"][0][0] == "1+1\n<conf>99</conf> 2\n2+3"
    assert steps["unknown"][1][0] == "Error: x is not a number"


def test_inspects_scorer_is_never_guessed():
    with pytest.raises(InputError, match=r"scores includes, match\. .*--column success=NAME"):
        read_log(LOGS / "sums.eval")
    with pytest.raises(InputError, match="Did you mean 'match'"):
        read_log(LOGS / "sums.eval", columns={"success": "mach"})


def inspect_log(**changes):
    """The example with one scorer, and with these changes to the first epoch of `easy`."""
    [log] = records_of("sums.json")
    for sample in log["samples"]:
        sample["scores"].pop("includes", None)
        if (sample["id"], sample["epoch"]) == ("easy", 1):
            sample |= changes
    return log


@pytest.mark.parametrize(
    ("value", "success"),
    [
        ("C", True),
        ("N", False),
        (1.0, True),
        (False, False),
        ("yes", True),
        ("0", False),
        (float("nan"), None),
    ],
)
def test_inspects_values_are_read_as_inspect_reads_them(save, value, success):
    log = read_log(
        save(inspect_log(scores={"match": {"value": value}}, metadata={"reward": 1, "task_id": 5}))
    )
    found = log.rows.filter(task_id="easy", attempt="1")["success"].to_list()
    assert (found, len(log.lost)) == (([], 3) if success is None else ([success] * 2, 2))


@pytest.mark.parametrize("value", ["P", 0.5, 7, [1]])
def test_partial_credit_is_not_an_outcome(save, value):
    with pytest.raises(InputError, match=r"sample 'easy', epoch 1: the score 'match' .* neither"):
        read_log(save(inspect_log(scores={"match": {"value": value}})))


def test_a_scorer_with_several_values_can_give_the_outcome_and_the_confidence(save):
    log = inspect_log()
    for sample in log["samples"]:
        sample["scores"] = {"judge": {"value": {"right": sample["id"] == "carry", "sure": 0.25}}}
    read = read_log(save(log), columns={"confidence": "judge.sure"})
    assert read.rows.filter(success=True).select("task_id", "score:stated").rows()[:2] == [
        ("carry", 0.6),
        ("carry", 0.25),
    ]


def test_an_invalidated_sample_is_lost_and_one_that_failed_with_an_error_crashed(save):
    assert len(read_log(save(inspect_log(invalidation={"author": "me"}))).lost) == 3
    log = read_log(save(inspect_log(error={"message": "boom"}, scores={"match": {"value": "I"}})))
    assert log.rows.filter(crashed=True)["task_id"].to_list() == ["easy"] * 2


def test_what_an_unfinished_run_never_logged_is_lost(tmp_path):
    with zipfile.ZipFile(LOGS / "sums.eval") as whole, zipfile.ZipFile(tmp_path / "a.eval", "w") as part:
        for name in ("_journal/start.json", "samples/easy_epoch_1.json", "samples/carry_epoch_1.json"):
            part.writestr(name, whole.read(name))
    log = read_log(tmp_path / "a.eval", columns=MATCH)
    assert (len(log.starts), len(log.lost)) == (2, 6)
    assert "count as lost: 6" in log.notes[0]
    (tmp_path / "b.eval").write_bytes((LOGS / "sums.eval").read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged, cut off"):
        read_log(tmp_path / "b.eval")


def user(text):
    return {"role": "user", "content": text}


def assistant(percent):
    return {"role": "assistant", "content": f"<conf>{percent}</conf>"}


def anthropic_call(messages, percent, **keys):
    content = [{"type": "text", "text": f"<conf>{percent}</conf>"}]
    response = {"id": f"msg_{percent}", "type": "message", "role": "assistant", "content": content}
    return {"request": {"messages": messages}, "response": response | {"stop_reason": "end_turn"}, **keys}


@pytest.mark.parametrize("key", ["input", "messages"])
def test_the_items_of_one_response_are_one_step(save, key):
    items = [
        user("Go."),
        {"type": "mcp_list_tools", "tools": []},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "<conf>1</conf>"}]},
        {"type": "web_search_call", "id": "ws", "action": {"query": "x"}},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "<conf>40</conf>"}],
        },
        {"type": "function_call", "name": "f", "arguments": '"<conf>2</conf>"'},
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": "data:..."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    first = 'web_search_call({"action": {"query": "x"}})\n<conf>40</conf>\nf("<conf>2</conf>")'
    steps = [("Go.", first, 0.4), ("[input_image]", "No.", None)]
    assert played(save({"task_id": "a", key: items, "success": 0})) == [("a", False, steps)]


def test_calls_that_repeat_the_conversation_are_one_episode_and_count_each_step_once(save):
    overloaded = {
        "request": {"messages": [user("A"), assistant(10), user("on")]},
        "error": {"message": "529"},
    }
    path = save(
        anthropic_call([user("A")], 10),
        anthropic_call([user("B")], 20),
        overloaded,
        anthropic_call([user("B"), assistant(20), user("on")], 40, success=False),
        anthropic_call([user("A"), assistant(10), user("on")], 30, success=True),
        anthropic_call([user("C")], 50),
    )
    assert confidences(path) == [[0.1, 0.3], [0.2, 0.4]]
    assert ([success for _, success, _ in played(path)], len(read_log(path).lost)) == ([True, False], 1)


def test_calls_with_one_task_and_attempt_are_one_episode_in_each_group(save):
    calls = [
        anthropic_call([user("A")], percent, task_id="a", attempt=0, arm=arm, success=1)
        for percent, arm in ((10, "x"), (20, "y"), (30, "x"))
    ]
    assert read_log(save(*calls), by="arm").rows.select("group", "step").rows() == [
        ("x", 0),
        ("x", 1),
        ("y", 0),
    ]
    with pytest.raises(InputError, match=r":2: .*the response 'msg_10' already"):
        read_log(save(calls[0], calls[0]))
    with pytest.raises(InputError, match=r":2: .*another 'success'"):
        read_log(save(calls[0], calls[2] | {"success": 0}))


def test_a_broken_line_of_responses_is_refused(save):
    first, second, *_ = records_of("responses.jsonl")
    for calls in ([second, first], [first, second, second]):
        with pytest.raises(InputError, match="follows 'resp_1a'"):
            read_log(save(*calls), outcomes=OUTCOMES)


def test_a_batchs_results_are_joined_by_custom_id_and_its_failures_are_lost(save, tmp_path):
    choice = {"message": assistant(70), "finish_reason": "length"}
    path = save(
        {"custom_id": "a", "response": None, "error": {"message": "expired"}},
        {"custom_id": "b", "response": {"body": {"object": "chat.completion", "choices": [choice]}}},
        {"custom_id": "c", "result": {"type": "succeeded", "message": anthropic_call([], 20)["response"]}},
        {"custom_id": "d", "result": {"type": "canceled"}},
    )
    (tmp_path / "o.csv").write_text("custom_id,success\na,0\nb,1\nc,0\nd,1\n")
    log = read_log(path, outcomes=tmp_path / "o.csv")
    found = log.rows.select("score:stated", "success", "reply_cut").rows()
    assert (sorted(found), len(log.lost)) == ([(0.2, False, False), (0.7, True, True)], 2)


def test_a_reply_that_is_also_among_the_messages_is_one_step(save):
    logged = {"messages": [user("A"), assistant(10)], "response": anthropic_call([], 10)["response"]}
    assert confidences(save(logged | {"success": 1})) == [[0.1]]


def test_a_chat_may_have_keys_that_a_batch_has(save):
    chat = {"custom_id": "a", "response": None, "result": True, "messages": [assistant(10)]}
    assert confidences(save(chat), columns={"success": "result"}) == [[0.1]]


def test_a_tables_row_may_keep_its_call(save):
    row = {"task_id": "a", "input": [user("A")], "confidence": 0.4, "success": 1}
    assert read_log(save(row)).score("stated").tolist() == [0.4]


def trajectory(*steps, **keys):
    numbered = [{"step_id": n, "source": "agent"} | step for n, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.7", "agent": {"name": "a", "version": "1"}, "steps": numbered, **keys}


def test_only_what_the_model_wrote_in_this_trajectory_is_a_step(save):
    steps = [
        {"message": "<conf>1</conf>", "is_copied_context": True},
        {"message": "<conf>2</conf>", "llm_call_count": 0},
        {"message": "Done.", "extra": {"confidence": 0.3}},
    ]
    path = save(trajectory(*steps, extra={"task_id": "a", "reward": 1}, continued_trajectory_ref="b.json"))
    assert played(path) == [("a", True, [("<conf>1</conf>\n<conf>2</conf>", "Done.", 0.3)])]
    assert "go on in another file" in read_log(path).notes[0]
    with pytest.raises(InputError, match="schema_version"):
        read_log(save(trajectory(*steps, schema_version="ATIF-v2.0")))


def test_a_harbor_job_gives_tasks_outcomes_and_continued_trajectories(tmp_path):
    def trial(name, files):
        (tmp_path / name / "agent").mkdir(parents=True)
        for file, content in ({"config.json": {}, "trial.log": ""} | files).items():
            (tmp_path / name / file).write_text(json.dumps(content, indent=1))

    first, second = {"message": "<conf>10</conf>"}, {"message": "<conf>20</conf>"}
    timeout = {"exception_type": "VerifierTimeoutError", "exception_message": "60 s"}
    continued = {
        "result.json": {"task_name": "a", "verifier_result": {"rewards": {"reward": 1.0}}},
        "agent/trajectory.json": trajectory(first, continued_trajectory_ref="trajectory.cont-1.json"),
        "agent/trajectory.cont-1.json": trajectory(first | {"is_copied_context": True}, second),
    }
    trial("a__1", continued)
    trial("a__2", continued | {"result.json": {"task_name": "a", "exception_info": timeout}})
    trial("b__1", {})
    assert played(tmp_path) == [("a", True, [("", first["message"], 0.1), ("", second["message"], 0.2)])]
    assert read_log(tmp_path).lost["task_id"].to_list() == ["a", None]
    (tmp_path / "a__1/agent/trajectory.cont-1.json").unlink()
    with pytest.raises(InputError, match=r"cont-1\.json is missing"):
        read_log(tmp_path)


class Spans:
    """Spans that the OpenTelemetry SDK itself prints to a file."""

    def __init__(self, path):
        self.path, self.file = path, path.open("w")
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=self.file)))
        self.tracer = provider.get_tracer("tests")

    def within(self, operation=None, **attributes):
        attributes |= {"gen_ai.operation.name": operation} if operation else {}
        return self.tracer.start_as_current_span("span", attributes=attributes)

    def call(self, percent, **attributes):
        reply = {"role": "assistant", "parts": [{"type": "text", "content": f"<conf>{percent}</conf>"}]}
        with self.within("chat", **{"gen_ai.output.messages": json.dumps([reply])} | attributes):
            pass


@pytest.fixture
def spans(tmp_path):
    spans = Spans(tmp_path / "spans.json")
    with spans.file:
        yield spans


def test_only_the_agents_own_calls_are_steps_and_each_counts_once(spans):
    with spans.within(**{"task.id": "a", "won": True, "success": False}):
        with spans.within("invoke_agent"):
            spans.call(10)
            with spans.within("execute_tool"):
                spans.call(1)
            with spans.within("chat") as failed:
                failed.set_status(StatusCode.ERROR, "429")
            reply = [{"role": "assistant", "parts": [{"type": "text", "content": "<conf>20</conf>"}]}]
            with spans.within("chat", **{"gen_ai.output.messages": json.dumps(reply)}):
                spans.call(20)
        spans.call(2)  # A judge's.
    with spans.within(**{"task.id": "b"}):
        spans.call(30)
    [(task, success, steps)] = played(spans.path, columns={"success": "won"})
    assert (task, success, [step[2] for step in steps]) == ("a", True, [0.1, 0.2])
    log = read_log(spans.path, columns={"success": "won"})
    assert (len(log.lost), log.notes[0][-9:]) == (1, "steps: 2.")
    with pytest.raises(InputError, match="holds no outcome"):
        read_log(spans.path)


def test_a_conversation_joins_traces_and_a_trace_is_found_however_its_id_is_written(spans, tmp_path):
    for percent in (10, 20):
        spans.call(percent, **{"gen_ai.conversation.id": "c"})
    with spans.within() as root:
        spans.call(30)
    (tmp_path / "o.csv").write_text("gen_ai.conversation.id,success\nc,1\n")
    assert confidences(spans.path, outcomes=tmp_path / "o.csv") == [[0.1, 0.2]]
    (tmp_path / "o.csv").write_text(f"Trace ID,success\n0x{root.get_span_context().trace_id:032X},1\n")
    assert confidences(spans.path, outcomes=tmp_path / "o.csv") == [[0.3]]


def test_a_span_of_another_operation_is_a_step_if_it_has_a_reply_and_wraps_no_call(spans):
    reply = [{"role": "assistant", "parts": [{"type": "text", "content": "<conf>1</conf>"}]}]
    with spans.within("invoke_workflow", won=True, **{"gen_ai.output.messages": json.dumps(reply)}):
        spans.call(10)
        spans.call(20, **{"gen_ai.operation.name": "responses"})
    with spans.within(won=False):
        spans.call(30, **{"gen_ai.operation.name": "invoke_agent"})
    with spans.within("invoke_agent", won=False) as failed:
        failed.set_status(StatusCode.ERROR, "no key")
    assert confidences(spans.path, columns={"success": "won"}) == [[0.1, 0.2], [0.3]]
    assert len(read_log(spans.path, columns={"success": "won"}).lost) == 1


def test_a_trace_of_several_tasks_is_not_taken_as_one_episode(spans):
    with spans.within(won=True):
        spans.call(10, task_id="a")
        spans.call(20, task_id="b")
    with pytest.raises(InputError, match="calls differ in 'task_id'"):
        read_log(spans.path, columns={"success": "won"})


def test_spans_whose_messages_are_cut_or_not_captured_are_refused(spans):
    with spans.within("chat"):
        pass
    with pytest.raises(InputError, match="capture of message content"):
        read_log(spans.path)
    spans.call(10, **{"gen_ai.input.messages": '[{"role": "us'})
    with pytest.raises(InputError, match=r"spans\.json:\d+: .*limit on an attribute's length"):
        read_log(spans.path)


def test_spans_may_come_in_any_order_twice_and_with_structured_messages(save):
    def wrapped(value):
        if isinstance(value, dict):
            return {"kvlistValue": {"values": [{"key": k, "value": wrapped(v)} for k, v in value.items()]}}
        if isinstance(value, list):
            return {"arrayValue": {"values": list(map(wrapped, value))}}
        return {"stringValue": value}

    batches = records_of("spans.jsonl")
    for batch in batches:
        [scope] = batch["resourceSpans"][0]["scopeSpans"]
        scope["spans"].reverse()
        for attribute in (each for span in scope["spans"] for each in span["attributes"]):
            if attribute["key"].endswith(".messages"):
                attribute["value"] = wrapped(json.loads(attribute["value"]["stringValue"]))
    assert played(save(*batches, *batches), outcomes=OUTCOMES) == played(LOGS / "anthropic.jsonl")


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(
    "name", ["sums.json", "responses.jsonl", "anthropic.jsonl", "atif.jsonl", "spans.jsonl"]
)
def test_a_mangled_log_is_read_or_refused_and_never_crashes(save, name):
    records, rng = records_of(name)[:2], random.Random(0)
    if name == "sums.json":
        records = [inspect_log()]
        records[0]["samples"] = [sample | {"events": []} for sample in records[0]["samples"][1:3]]
    outcomes = None if name in ("sums.json", "anthropic.jsonl") else OUTCOMES
    for _ in range(80):
        mangled = copy.deepcopy(records)
        holder, key = rng.choice(list(places_in(mangled)))
        holder[key] = rng.choice([None, 3, 0.5, "", "x", [], {}, [1], {"a": 1}, [{}]])
        try:
            assert len(read_log(save(*mangled), outcomes=outcomes).rows)
        except InputError as error:
            assert "log.jsonl" in str(error)
