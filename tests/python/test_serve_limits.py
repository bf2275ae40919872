"""What `isobit serve` refuses, and how it deals with clients that leave, stall or flood it."""

import json
import math
import resource
import select
import shutil
import signal
import socket
import struct
import time
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file
from scripted_model import ENDLESS
from serving import ask, path_of

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "1"}
LONG = {"prompt": ENDLESS, "max_tokens": 1 << 20}
CHAT = {"messages": [{"role": "user", "content": "1"}]}
FUNCTION = {"type": "function", "function": {"name": "f"}}
CONTEXT = ["--context", 1 << 17, "--cache-tokens", 1 << 18]


@pytest.fixture(scope="module")
def server(serve, scripted_model):
    with serve(scripted_model, *CONTEXT, "--max-queue", 4, "--max-output-bytes", 100_000) as running:
        yield running


@pytest.fixture(autouse=True)
def is_undisturbed(server):
    yield
    wait_until_idle(server)
    assert ask(server, SHORT)[0]["text"] == "ok END!"


def wait_until(server, **wanted):
    deadline = time.monotonic() + 30
    while (found := {name: server.metrics()[f"isobit_{name}"] for name in wanted}) != wanted:
        assert time.monotonic() < deadline, found
        time.sleep(0.005)


def wait_until_idle(server):
    wait_until(server, requests_in_progress=0, sequences_running=0, cache_tokens_in_use=0)


def refusal(response, status):
    assert response[0] == status, response
    error = json.loads(response[1])["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def raw_post(body, version="1.1"):
    data = json.dumps(body)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return f"POST {COMPLETIONS} HTTP/{version}\r\n{headers}\r\n\r\n{data}".encode()


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def exchange(server, data):
    """Everything that the server says before it closes the connection."""
    with connect(server, data) as connection, connection.makefile("rb") as response:
        return response.read().decode()


@pytest.mark.parametrize(
    ("base", "param", "value"),
    [
        *(
            (SHORT, "prompt", value)
            for value in [None, 5, [], [[]], [1, "a"], [1.5], [-1], [2**32 + 1], ["a"] * 5]
        ),
        *((SHORT, "max_tokens", value) for value in [-1, 1.5, "8", 2**31, True]),
        *((SHORT, "stop", value) for value in ["", [1], ["a"] * 65, "a" * 1025]),
        *((SHORT, "logit_bias", value) for value in [[], {"x": 1}, {"9999": 1}, {"1": 101}]),
        (SHORT, "n", 0),
        (SHORT, "n", 5),
        (SHORT, "temperature", -1),
        (SHORT, "top_p", 1.5),
        (SHORT, "seed", "1"),
        (SHORT, "stream", 1),
        (SHORT, "stream_options", {"continuous_usage_stats": True}),
        (SHORT, "logprobs", 21),
        (SHORT, "best_of", 2),
        (SHORT, "suffix", "end"),
        (SHORT, "mirostat", 2),
        (SHORT, "tools", [FUNCTION]),
        *((CHAT, "messages", value) for value in [[], "a", [{}], [{"role": "x", "content": "a"}]]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]),
        (CHAT, "top_logprobs", 2),
        (CHAT, "response_format", {"type": "json_object"}),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tools", [{"type": "web_search"}]),
        (CHAT, "tools", [FUNCTION | {"function": {"name": "f", "strict": True}}]),
        (CHAT, "chat_template_kwargs", {"add_generation_prompt": False}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_parameter_is_refused_by_name(server, base, param, value):
    assert refusal(server.fetch(path_of(base), base | {param: value}), 400)["param"] == param


def test_what_asks_for_nothing_is_accepted(server):
    extras = {
        "best_of": 1,
        "suffix": "",
        "user": "u",
        "stop": [],
        "logit_bias": {},
        "n": 1.0,
        "grammar": None,
    }
    assert ask(server, SHORT | extras) == ask(server, SHORT)
    assert server.fetch(COMPLETIONS, b"\xef\xbb\xbf" + json.dumps(SHORT).encode())[0] == 200


def test_tools_are_refused_if_the_template_would_drop_them(serve, scripted_model, tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[-1].content }}")
    with serve(scripted_model, "--chat-template", tmp_path / "plain.jinja") as plain:
        assert refusal(plain.fetch(path_of(CHAT), CHAT | {"tools": [FUNCTION]}), 400)["param"] == "tools"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"[" * 100_000,
        b'{"prompt": "\xff"}',
        b'{"n": 1, "n": 2}',
        ('{"' + "é" * 99 + '": 1}').encode(),
    ],
    ids=lambda body: str(body[:12]),
)
def test_malformed_bodies(server, body):
    refusal(server.fetch(COMPLETIONS, body), 400)


def test_paths_and_methods(server):
    refusal(server.fetch("/v1/embeddings", SHORT), 404)
    refusal(server.fetch(COMPLETIONS), 405)
    refusal(server.fetch("/metrics", SHORT), 405)
    assert exchange(server, b"HEAD /health HTTP/1.0\r\n\r\n").endswith("\r\n\r\n")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nLong: " + b"x" * 100_000 + b"\r\n\r\n", 400),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9999999\r\n\r\n", 413),
        (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffff\r\n", 413),
    ],
    ids=["garbage", "headers", "length", "expect", "chunked"],
)
def test_errors_below_json_have_the_same_shape(server, data, status):
    head, body = exchange(server, data).split("\r\n\r\n")
    refusal((int(head.split()[1]), body), status)


def test_a_client_that_sends_too_much_hears_why(server):
    assert str(8 << 20) in refusal(server.fetch(COMPLETIONS, b" " * (40 << 20)), 413)["message"]


def test_old_and_pipelining_clients(server):
    stream = exchange(server, raw_post(SHORT | {"stream": True}, "1.0\r\nConnection: keep-alive"))
    assert stream.endswith("data: [DONE]\n\n") and "Content-Length" not in stream
    three = raw_post(SHORT | {"stream": True}) + raw_post(SHORT) + raw_post({"prompt": "2"}, "1.0")
    answers = exchange(server, three)
    assert answers.index("[DONE]") < answers.index("ok END!") < answers.index("5 € each")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "site.example:8000"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "Application/JSON; charset=utf-8", "Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_web_page_cannot_use_a_server_without_a_key(server, headers, status):
    assert server.fetch(COMPLETIONS, SHORT, headers)[0] == status


@pytest.mark.parametrize("way", ["flag", "environment"])
def test_api_key(serve, scripted_model, way):
    flags = ["--api-key", "secret"] if way == "flag" else []
    with serve(scripted_model, *flags, env={"ISOBIT_API_KEY": "other" if flags else "secret"}) as locked:
        for wrong in ["", "secret", "Bearer ", "Bearer secre", "Bearer secrets", "Bearer other"]:
            error = refusal(locked.fetch(COMPLETIONS, SHORT, {"Authorization": wrong}), 401)
            assert error["code"] == "invalid_api_key"
        assert [locked.fetch(path)[0] for path in ["/v1/models", "/metrics", "/x", "/health"]] == [
            401
        ] * 3 + [200]
        assert (
            locked.fetch(COMPLETIONS, SHORT, {"Authorization": "Bearer secret", "Host": "a.example"})[0]
            == 200
        )
        assert "secret" not in locked.log()


def test_starting(isobit, server, scripted_model):
    assert f"at {server.url}/v1" in server.log()
    command = ["serve", "--model", scripted_model, "--port"]
    assert "in use" in isobit.fails(*command, server.port)
    assert "ISOBIT_API_KEY is empty" in isobit.fails(*command, 0, env={"ISOBIT_API_KEY": ""})
    assert "131072" in isobit.fails(*command, 0, "--context", 1 << 18)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", ["close", "reset", "close after pipelining"])
def test_a_departed_clients_work_is_freed(serve, scripted_model, stream, way):
    with serve(scripted_model, *CONTEXT, "--draft-tokens", 0) as own:
        with connect(own, raw_post(LONG | {"n": 2, "stream": stream})) as connection:
            wait_until(own, sequences_running=2)
            if way == "reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if way == "close after pipelining":
                connection.sendall(b"GET")
                own.metrics()
        wait_until_idle(own)
        assert own.metrics()["isobit_requests_abandoned_total"] == 1


def test_only_a_client_that_keeps_the_server_waiting_is_idle(serve, scripted_model):
    with serve(scripted_model, *CONTEXT, "--sequences", 1, "--draft-tokens", 0, "--idle-seconds", 1) as own:
        with closing(own.send(COMPLETIONS, LONG | {"stream": True, "n": 8})) as streaming:
            stream, deadline = streaming.getresponse(), time.monotonic() + 1.5
            queued, silent = own.send(COMPLETIONS, SHORT | {"stream": True}), connect(own, b"")
            while time.monotonic() < deadline:
                assert stream.read1()
            assert own.metrics()["isobit_requests_abandoned_total"] == 0
        with closing(queued), silent:
            assert queued.getresponse().read().endswith(b"[DONE]\n\n")
            assert silent.recv(1) == queued.sock.recv(1) == b""


def test_a_stop_string_frees_its_choice(server):
    before = server.metrics()["isobit_generated_tokens_total"]
    assert ask(server, LONG | {"stop": ENDLESS * 3})[0]["finish_reason"] == "stop"
    wait_until_idle(server)
    assert server.metrics()["isobit_generated_tokens_total"] - before < 1000


def test_the_queue_is_bounded(serve, scripted_model):
    with serve(scripted_model, *CONTEXT, "--max-queue", 4, "--sequences", 3, "--draft-tokens", 0) as own:
        with connect(own, raw_post(LONG | {"n": 3})):
            wait_until(own, sequences_running=3)
            refusal(own.fetch(COMPLETIONS, SHORT | {"n": 2}), 429)
            waiting = own.send(COMPLETIONS, SHORT)
            wait_until(own, sequences_waiting=1)
            assert refusal(own.fetch(COMPLETIONS, SHORT), 429)["code"] == "queue_full"
        with closing(waiting):
            assert waiting.getresponse().status == 200


def test_connections_past_the_limit_on_files_wait(serve, scripted_model):
    with serve(scripted_model) as own:
        resource.prlimit(own.process.pid, resource.RLIMIT_NOFILE, (32, 32))
        with ExitStack() as idle:
            for _ in range(40):
                idle.enter_context(connect(own, b""))
            waiting = own.send(COMPLETIONS, SHORT)
            assert not select.select([waiting.sock], [], [], 0.2)[0]
        with closing(waiting):
            assert waiting.getresponse().status == 200
        assert own.log().count("\n") == 1


def test_output_is_bounded(server):
    wordy = LONG | {"logprobs": 20, "n": 3}
    assert refusal(server.fetch(COMPLETIONS, wordy), 400)["code"] == "reply_too_large"
    before = server.metrics()["isobit_requests_abandoned_total"]
    with connect(server, raw_post(wordy | {"stream": True})):
        assert ask(server, SHORT)[0]["text"] == "ok END!"
        wait_until(server, requests_abandoned_total=before + 1)


def test_others_are_served_while_a_huge_prompt_is_read(server):
    with closing(server.send(COMPLETIONS, {"prompt": "a b " * 1_000_000})) as huge:
        wait_until(server, requests_in_progress=1)
        ask(server, SHORT)
        assert server.metrics()["isobit_requests_in_progress"] == 1
        response = huge.getresponse()
        assert refusal((response.status, response.read()), 400)["code"] == "context_length_exceeded"


def test_leaving_while_the_prompt_is_read(server):
    with closing(server.send(COMPLETIONS, LONG | {"prompt": "a b " * 1_000_000})):
        wait_until(server, requests_in_progress=1)


def test_damaged_weights_fail_the_request_alone(serve, scripted_model, tmp_path):
    model = shutil.copytree(scripted_model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ord("N")] = math.nan
    save_file(tensors, model / "model.safetensors")
    with serve(model) as damaged:
        assert "not finite" in refusal(damaged.fetch(COMPLETIONS, SHORT), 500)["message"]
        *_, text, error, _ = damaged.fetch(COMPLETIONS, SHORT | {"stream": True})[1].split("\n\n")
        assert '"text":"N"' in text and "not finite" in error
        assert ask(damaged, {"prompt": "2"})[0]["text"] == "5 € each"


@pytest.mark.parametrize("ending", ["time", "second signal"])
def test_shutdown(serve, scripted_model, ending):
    flags = [*CONTEXT, "--draft-tokens", 0, "--shutdown-seconds", 0 if ending == "time" else 600]
    with serve(scripted_model, *flags) as own:
        endless = own.send(COMPLETIONS, LONG)
        wait_until(own, sequences_running=1)
        brief = own.send(COMPLETIONS, LONG | {"max_tokens": 2000, "stream": True})
        with closing(endless), closing(brief):
            begun = brief.getresponse()
            own.process.send_signal(signal.SIGINT)
            stream = begun.read().decode()
            if ending == "second signal":
                assert stream.endswith("[DONE]\n\n") and not own.is_ready()
                own.process.send_signal(signal.SIGTERM)
            response = endless.getresponse()
            assert "shutting down" in refusal((response.status, response.read()), 503)["message"]
        assert own.process.wait(30) == 0


def test_metrics(server):
    before = server.metrics()
    ask(server, SHORT | {"n": 2})
    server.fetch(COMPLETIONS, {})
    growth = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert growth["isobit_generated_tokens_total"] == 8
    assert (
        growth['isobit_responses_total{status="200"}'] == growth['isobit_responses_total{status="400"}'] == 1
    )
    assert (
        growth['isobit_request_seconds_bucket{le="+Inf"}'] == growth["isobit_first_token_seconds_count"] == 1
    )
    families = list(text_string_to_metric_families(server.fetch("/metrics")[1]))
    assert {family.type for family in families} == {"counter", "gauge", "histogram"}
    assert sum(len(family.samples) for family in families) == len(growth)
