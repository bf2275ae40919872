"""Hub names, downloads and the cache, against a mock hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from mock_hub import COMMIT, NAME, MockHub
from runs import TOOL_TEMPLATE, outcome

TOKENIZE = ("tokenize", "--model", NAME)


def files_with_id(token_id):
    tokenizer = {"model": {"vocab": {"a": token_id}, "merges": []}}
    return {
        "config.json": b'{"model_type": "llama"}',
        "tokenizer.json": json.dumps(tokenizer).encode() + b" " * 5000,
        "model.safetensors": b"weights",
        "pytorch_model.bin": b"the same weights",
        "vocab.json": b"{}",
    }


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub(files_with_id(7))
    for name in ["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.stop()


@pytest.fixture
def token_id(isobit):
    """The id that a model's tokenizer gives to "a", which tells the versions apart."""
    return lambda name=NAME, **env: isobit.json("tokenize", "--model", name, input="a", env=env)[0][0]


def test_only_needed_files_are_fetched_and_only_once(hub, token_id):
    assert token_id() == 7
    assert hub.downloaded() == {"config.json", "tokenizer.json"}
    hub.requests.clear()
    assert token_id(f"{NAME}@{COMMIT}") == token_id(HF_HUB_OFFLINE="1") == 7
    assert hub.requests == []
    assert token_id() == 7
    assert [request.method for request in hub.requests] == ["HEAD"]


def test_huggingface_hub_reads_what_isobit_caches(hub, token_id, tmp_path):
    token_id()
    path = hf_hub_download(NAME, "tokenizer.json", cache_dir=tmp_path / "hub", local_files_only=True)
    assert Path(path).read_bytes() == files_with_id(7)["tokenizer.json"]
    report = scan_cache_dir(tmp_path / "hub")
    assert not report.warnings
    assert [repository.refs["main"].commit_hash for repository in report.repos] == [COMMIT]


def test_isobit_reads_what_huggingface_hub_caches(hub, token_id, tmp_path):
    cache = tmp_path / "elsewhere"
    for name in ["config.json", "tokenizer.json"]:
        hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.url, token=False)
    # A server that answers nothing but errors leaves it unknown whether there are more side files.
    hub.token = "not given"
    assert token_id(HF_HUB_CACHE=str(cache)) == 7
    hub.token = None
    hub.requests.clear()
    assert token_id(HF_HUB_CACHE=str(cache)) == 7
    assert not hub.downloaded()


def test_revisions(hub, token_id, isobit):
    hub.commits["2" * 40] = files_with_id(8)
    hub.revisions["refs/pr/1"] = "2" * 40
    assert (token_id(), token_id(f"{NAME}@refs/pr/1"), token_id(f"{NAME}@{'2' * 40}")) == (7, 8, 8)
    assert 'no revision "v9"' in isobit.fails("tokenize", "--model", f"{NAME}@v9")


def test_a_branch_is_followed_and_the_cache_stands_in_for_the_hub(hub, token_id, isobit):
    assert token_id() == 7
    hub.commits["2" * 40], hub.revisions["main"] = files_with_id(8), "2" * 40
    hub.cut = {"tokenizer.json": 1000}
    assert f"older version, which is {NAME}@{COMMIT}" in isobit.fails(*TOKENIZE)
    assert token_id(HF_HUB_OFFLINE="1") == 7
    hub.cut = {}
    assert token_id() == token_id(HF_HUB_OFFLINE="1") == 8
    hub.stop()
    assert (token_id(), token_id(f"{NAME}@{COMMIT}")) == (8, 7)


@pytest.mark.parametrize("name", [NAME, f"{NAME}@dev"])
def test_a_run_keeps_its_commit_when_the_branch_moves(hub, isobit, train, make_model, name):
    hub.commits[COMMIT], hub.revisions["dev"] = files_in(train.model), COMMIT
    run = train(model=name, save_every=2)
    expected = outcome(run)
    hub.commits["2" * 40] = files_in(make_model(seed=1))
    hub.revisions = dict.fromkeys(["main", "dev", "other"], "2" * 40)
    assert outcome(train("new", model=name)) != expected
    (run / "model.safetensors").unlink()
    assert "has other content" in train.fails(model=f"{NAME}@other", resume=True)
    assert outcome(train(model=name, resume=True)) == expected
    isobit("verify", run)
    isobit("verify", run, "--model", name)


def test_all_that_shapes_a_chat_is_fetched(hub, isobit, tmp_path):
    chat = {"chat_template.jinja": b"{{ 1 }}", "chat_settings.json": b"{}", TOOL_TEMPLATE: b"{{ 2 }}"}
    hub.commits[COMMIT] |= chat
    isobit(*TOKENIZE)
    for name, content in chat.items():
        path = hf_hub_download(NAME, name, cache_dir=tmp_path / "hub", local_files_only=True)
        assert Path(path).read_bytes() == content


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, token_id, isobit, tmp_path, source):
    hub.token = "hf_test"
    assert "gated" in isobit.fails(*TOKENIZE)
    hub.requests.clear()
    (tmp_path / "token").write_bytes(b"hf_test\r\n" if source == "file" else b"hf_older")
    assert token_id(HF_TOKEN="hf_test" if source == "variable" else "") == 7
    sent = {(request.host, request.authorization) for request in hub.requests}
    assert sent == {("hub", "Bearer hf_test"), ("storage", None)}


def test_a_token_of_two_lines_is_neither_sent_nor_shown(hub, isobit):
    message = isobit.fails(*TOKENIZE, env={"HF_TOKEN": "hf_test\nsecond line"})
    assert "HF_TOKEN: must hold one word" in message and "hf_test" not in message
    assert hub.requests == []


@pytest.mark.parametrize("resumes", [True, False])
def test_a_cut_download_goes_on(hub, token_id, isobit, resumes):
    hub.cut, hub.resumes = {"tokenizer.json": 1000}, resumes
    assert "tokenizer.json broke off" in isobit.fails(*TOKENIZE)
    hub.cut = {}
    hub.requests.clear()
    assert token_id() == 7
    assert hub.downloaded() == {"tokenizer.json"}
    if resumes:
        assert [request.range for request in hub.requests if request.host == "storage"] == ["bytes=1000-"]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_corrupt_download_is_not_kept(hub, token_id, isobit, name):
    hub.corrupt = {name}
    assert f"{name} arrived corrupt" in isobit.fails(*TOKENIZE)
    hub.corrupt = set()
    assert token_id() == 7
    assert name in hub.downloaded()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_short_rate_limit_is_waited_out_and_a_long_one_is_named(hub, token_id, isobit, method):
    hub.limits = {(method, "tokenizer.json"): [1, 120]}
    assert "(HTTP 429); try again in 120 seconds" in isobit.fails(*TOKENIZE)
    assert token_id() == 7
    assert not hub.limits[method, "tokenizer.json"]


def test_redirects_that_never_end_are_given_up(hub, token_id, isobit):
    hub.circles = True
    assert "redirects" in isobit.fails(*TOKENIZE)
    hub.circles = False
    assert token_id() == 7


def test_a_read_only_cache_serves_what_it_has_and_names_what_it_cannot_take(hub, token_id, isobit, tmp_path):
    token_id()
    for path in (tmp_path / "hub").rglob("*"):
        path.chmod(0o555)
    assert isobit.json(*TOKENIZE, input="a", unprivileged=True) == [[7]]
    message = isobit.fails("generate", "--model", NAME, "--prompt", "a", unprivileged=True)
    assert "cannot write: Permission denied" in message


def test_a_download_onto_a_full_disk_says_so(hub, token_id, isobit, tmp_path):
    hub.cut = {"tokenizer.json": 1000}
    isobit.fails(*TOKENIZE)
    hub.cut = {}
    (partial,) = tmp_path.glob("hub/*/blobs/*.incomplete")
    partial.unlink()
    partial.symlink_to("/dev/full")
    assert "No space left on device" in isobit.fails(*TOKENIZE)
    partial.unlink()
    assert token_id() == 7


@pytest.mark.parametrize("shard", ["../outside", "/outside", "a/outside", "..\\outside", ".."])
def test_an_index_cannot_name_a_path(hub, isobit, shard):
    index = json.dumps({"weight_map": {"a": shard}}).encode()
    hub.commits[COMMIT] = {"config.json": b"{}", "model.safetensors.index.json": index, shard: b"-"}
    assert "with no folder" in isobit.fails("generate", "--model", NAME, "--prompt", "a")
    assert shard not in {request.file for request in hub.requests}


def test_a_deleted_blob_is_fetched_again(hub, token_id, tmp_path):
    token_id()
    next(tmp_path.glob("hub/*/snapshots/*/tokenizer.json")).resolve().unlink()
    assert token_id() == 7


def test_processes_share_one_download(hub, token_id):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(token_id, [NAME] * 4)) == [7] * 4
    assert sum(request.host == "storage" for request in hub.requests) == 1


def test_an_etag_cannot_name_a_path(hub, isobit, tmp_path):
    hub.etag = "../../outside"
    assert "no usable commit and ETag" in isobit.fails(*TOKENIZE)
    assert not list(tmp_path.rglob("outside*"))


def test_a_missing_model_says_why(hub, isobit):
    assert "no such model" in isobit.fails("tokenize", "--model", "owner/other")
    hub.requests.clear()
    assert "HF_HUB_OFFLINE" in isobit.fails(*TOKENIZE, env={"HF_HUB_OFFLINE": "True"})
    assert hub.requests == []
    hub.stop()
    assert "cannot be reached" in isobit.fails(*TOKENIZE)


@pytest.mark.parametrize("path", ["rnu", "runs/typo", "./a/b", "/a", "a/b/c", "../a", "a/b@../c", ""])
def test_a_mistyped_path_stays_off_the_network(hub, isobit, tmp_path, path):
    (tmp_path / "runs").mkdir()
    assert "no such folder" in isobit.fails("tokenize", "--model", path, cwd=tmp_path)
    assert hub.requests == []


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_weights_are_fetched_whole_or_in_shards(hub, isobit, make_model, shard_size):
    folder = make_model(max_shard_size=shard_size)
    files = files_in(folder)
    hub.commits[COMMIT] = {**files, "pytorch_model.bin": b"the same weights"}
    generate = ("generate", "--prompt", "the river", "--max-tokens", 2, "--seed", 1, "--model")
    last = max(name for name in files if name.endswith(".safetensors"))
    hub.cut = {last: 100}
    assert f"{last} broke off" in isobit.fails(*generate, NAME)
    offline = {"HF_HUB_OFFLINE": "1"}
    assert f"{last} is not in the cache" in isobit.fails(*generate, f"{NAME}@{COMMIT}", env=offline)
    hub.cut = {}
    expected = isobit.json(*generate, folder)
    assert isobit.json(*generate, NAME) == expected
    assert hub.downloaded() == set(files)
    hub.requests.clear()
    assert isobit.json(*generate, NAME) == expected
    assert len(hub.requests) == 1


def test_an_adapters_files_are_fetched(hub, isobit):
    hub.commits[COMMIT] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"-", "README.md": b"-"}
    assert "is an adapter" in isobit.fails("generate", "--model", NAME, "--prompt", "a")
    assert hub.downloaded() == {"adapter_config.json", "adapter_model.safetensors"}


def test_an_adapter_names_its_base_by_commit(hub, isobit, train):
    hub.commits[COMMIT] = files_in(train.model)
    run = train(model=NAME, lora_rank=2, steps=1)
    config = json.loads((run / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, COMMIT)
    score = ["score", "--data", train.data, "--model"]
    assert isobit.json(*score, run) == isobit.json(*score, train.model, "--adapter", run)
