"""The record of a run, and verify, diff and report, which read it."""

import json
import shutil
from html.parser import HTMLParser

import pytest
from runs import flip_last_bit, read_log, read_record, sha256, snapshot, write_ids
from small_models import sample_text, write_jsonl


def edit_log(run, step, **values):
    log = read_log(run)
    log[step - 1].update(values)
    write_jsonl(run / "log.jsonl", log)


def edit_record(run, change):
    record = read_record(run)
    change(record)
    (run / "run.json").write_text(json.dumps(record))


def test_the_record_holds_the_digests_of_inputs_and_outputs(train):
    run = train()
    record = read_record(run)
    assert record["inputs"]["data"]["sha256"] == sha256(train.data)
    assert record["inputs"]["model"]["files"]["model.safetensors"] == sha256(
        train.model / "model.safetensors"
    )
    assert record["outputs"] == {k: v for k, v in snapshot(run).items() if k not in ("run.json", "log.jsonl")}


def test_a_hub_model_is_replayed_at_its_commit(isobit, train, make_model, tmp_path):
    repository = tmp_path / "home/hub/models--someone--small"
    env = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}

    def publish(model, commit):
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    publish(train.model, "a" * 40)
    isobit(*train.arguments("run", model="someone/small"), env=env)
    assert read_record(tmp_path / "run")["inputs"]["model"]["commit"] == "a" * 40
    publish(make_model(seed=1), "b" * 40)
    isobit("verify", tmp_path / "run", env=env)


def test_verify_replays_everything_and_writes_nothing(isobit, train, tmp_path):
    run = train(steps=7, save_every=3, eval_split=2, eval_every=0, save_dtype="bf16", threads=1)
    before = snapshot(run)
    (tmp_path / "scratch").mkdir()
    result = isobit(
        "verify", run, "--threads", 3, "--isa", "reference", env={"TMPDIR": str(tmp_path / "scratch")}
    )
    assert result.stdout == "Verified: steps 1 to 7\nVerified: 2 checkpoints\nVerified: the final weights\n"
    assert snapshot(run) == before and not list((tmp_path / "scratch").iterdir())


def test_a_range_starts_at_a_checkpoint_and_says_what_it_left_out(isobit, train):
    run = train(steps=8, save_every=3)
    edit_log(run, 2, loss=1.0)
    assert isobit("verify", run, "--from", 5, "--to", 5).stdout.splitlines() == [
        "Verified: steps 4 to 5",
        "Not checked: steps 1 to 3, before the checkpoint that the replay starts from",
        "Not checked: steps 6 to 8",
        "Not checked: the final weights",
    ]
    assert "step 2 differs" in isobit.fails("verify", run, "--from", 3)
    assert "within the log's 8 steps" in isobit.fails("verify", run, "--to", 9)


def test_a_run_survives_being_moved(isobit, train, tmp_path):
    project = tmp_path / "project"
    model = shutil.copytree(train.model, project / "base")
    train("project/runs/a", model=model, data=shutil.copy(train.data, project))
    alone = shutil.copytree(project / "runs/a", tmp_path / "alone")
    isobit("verify", alone)
    moved = project.rename(tmp_path / "moved")
    isobit("verify", "a", cwd=moved / "runs")
    assert "with --model" in isobit.fails("verify", alone)
    isobit("verify", alone, "--model", moved / "base", "--data", train.data)


@pytest.mark.parametrize(
    "values", [{"digest": "0" * 64}, {"loss": 2.5}, {"grad_norm": 1}, {"learning_rate": 1}, {"eval_loss": 1}]
)
def test_verify_names_the_first_step_that_differs(isobit, train, values):
    run = train(eval_split=2, eval_every=3)
    edit_log(run, 3, **values)
    edit_log(run, 4, **values)
    result = isobit("verify", run, check=False)
    assert (
        result.returncode == 3 and "step 3 differs" in result.stderr and next(iter(values)) in result.stderr
    )
    assert result.stdout == "Verified: steps 1 to 2\nNot verified: steps 3 to 4\n"


def test_verify_names_the_input_that_changed(isobit, train, tmp_path):
    model = shutil.copytree(train.model, tmp_path / "model")
    text = tmp_path / "text.txt"
    text.write_text(sample_text(60))
    run = train(model=model, data=text)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][5:]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "tokenizer: tokenizer.json has other content" in isobit.fails("verify", run)
    text.write_text(sample_text(60, seed=1))
    assert "text.txt has other content" in isobit.fails("verify", run, "--model", train.model)


def test_verify_finds_changed_weights_checkpoints_and_logs(isobit, train, tmp_path):
    original = train(save_every=2)
    weights, checkpoint, short = (shutil.copytree(original, tmp_path / name) for name in "abc")
    flip_last_bit(weights / "model.safetensors")
    assert "model.safetensors has changed" in isobit.fails("verify", weights)
    edit_record(weights, lambda r: r["outputs"].update({r["weights"]: sha256(weights / r["weights"])}))
    assert "the final weights differ" in isobit.fails("verify", weights)

    folder = checkpoint / "checkpoints/step-000004"
    flip_last_bit(folder / "moment1.safetensors")
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["files"]["moment1.safetensors"] = sha256(folder / "moment1.safetensors")
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    assert "step-000004/moment1.safetensors is not what the replay gives" in isobit.fails(
        "verify", checkpoint
    )

    write_jsonl(short / "log.jsonl", read_log(short)[:3])
    assert "has 3 steps, but the run has 5" in isobit.fails("verify", short)
    (original / "model.safetensors").unlink()
    assert "Not checked: the final weights" in isobit("verify", original).stdout


def test_older_records_open_and_newer_ones_are_refused(isobit, train):
    run = train()
    edit_record(run, lambda record: record["recipe"].pop("groups"))
    isobit("verify", run)
    edit_record(run, lambda record: record.update(arithmetic_version=999))
    assert "arithmetic version 999" in isobit.fails("verify", run)
    isobit("report", run)
    edit_record(run, lambda record: record.update(isobit_run=2))
    assert "upgrade" in isobit.fails("report", run)
    assert "has no run.json" in isobit.fails("verify", train.model)


def test_diff_says_where_runs_part_and_why(isobit, train, tmp_path):
    def diff(other):
        result = isobit("diff", run, other, check=False)
        assert result.returncode == 3
        return result.stdout

    run = train()
    same = train("same", threads=1, batch_size=1, gradient_accumulation_steps=2, save_every=2)
    assert "All 5 logged steps are equal" in isobit("diff", run, same).stdout
    text = diff(train("cosine", schedule="cosine"))
    assert "part at step 2: learning_rate 0.008 against" in text and "schedule: linear against cosine" in text
    text = diff(train("data", data=write_ids(tmp_path / "other.jsonl", 10, seed=1)))
    assert "part at step 1: loss" in text and "other.jsonl has other content" in text
    flip_last_bit(same / "model.safetensors")
    assert "has changed since it was saved" in diff(same)
    edit_log(same, 4, digest="f" * 64)
    assert "part at step 4: digest" in diff(same) and "isobit verify" in diff(same)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def lines(self):
        points = [attributes["points"].split() for tag, attributes in self.tags if tag == "polyline"]
        return [[tuple(map(float, point.split(","))) for point in line] for line in points]


def test_the_report_draws_the_log_and_keeps_text_as_text(isobit, train, tmp_path):
    column = "</td><script>alert('&')</script>"
    data = write_jsonl(tmp_path / "<b>.jsonl", [{column: sample_text(5, seed)} for seed in range(10)])
    run = train("<img src=x>", data=data, text_column=column, eval_split=2, eval_every=2)
    assert isobit("report", run).stdout == f"{run}/report.html\n"
    page = Page(run / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "link", "a"}
    assert (
        column in page.text and "<img src=x>" in page.text and sha256(run / "model.safetensors") in page.text
    )
    loss, _, held_out, rate, norm = page.lines()
    assert [len(line) for line in (loss, held_out, rate, norm)] == [4, 2, 4, 4]
    losses = [line["loss"] for line in read_log(run)]
    assert sorted(range(4), key=lambda i: loss[i][1]) == sorted(range(4), key=lambda i: -losses[i])

    isobit("report", run)
    assert "not a report" in isobit.fails("report", run, "--out", run / "log.jsonl")


def test_the_report_of_a_long_run_is_small_and_keeps_a_spike(isobit, train):
    run = train(steps=1)
    (line,) = read_log(run)
    write_jsonl(
        run / "log.jsonl", [{**line, "step": i, "loss": 9 if i == 7777 else 1} for i in range(1, 20001)]
    )
    isobit("report", run)
    assert (run / "report.html").stat().st_size < 100_000
    assert len({y for _, y in Page(run / "report.html").lines()[0]}) == 2


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_runs_verify_and_report(isobit, train, steps):
    run = train(steps=steps, init=True, lr=0)
    assert "Verified: the final weights" in isobit("verify", run).stdout
    isobit("report", run)
    assert "nan" not in (run / "report.html").read_text().split("<h2>")[0].split("</h1>")[1]
