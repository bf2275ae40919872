"""Starts OpenAI-compatible servers and loads them with requests, for the benchmarks and the tests."""

import http.client
import json
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

Json = dict[str, Any]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    output: IO[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        self.output.seek(0)
        return self.output.read().decode(errors="replace")

    def send(
        self, path: str, body: Json | bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = "GET" if data is None else "POST"
        connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        return connection

    def fetch(
        self, path: str, body: Json | bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, str]:
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        samples = (line.split() for line in self.fetch("/metrics")[1].splitlines() if line[0] != "#")
        return {name: float(value) for name, value in samples}

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self.fetch("/health")[0] == 200
        return False


@contextmanager
def run_server(command: Iterable[object], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Adds a free --port to the command, and expects the server to end in order."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with (
        tempfile.TemporaryFile("a+b") as output,
        subprocess.Popen(words, stdout=output, stderr=output, env=env) as process,
    ):
        server = Server(process, port, output)
        try:
            while process.poll() is None and not server.is_ready():
                time.sleep(0.01)
            if process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{server.log()}")
            yield server
            process.send_signal(signal.SIGTERM)
            if process.wait(60):
                raise RuntimeError(f"the server's exit code is {process.returncode}:\n{server.log()}")
        finally:
            process.kill()


def path_of(request: Json) -> str:
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


def stream_chunks(body: str) -> list[Json]:
    *events, last = (event.removeprefix("data: ") for event in body.split("\n\n") if event)
    if last != "[DONE]":
        raise RuntimeError(f"the stream ends with {last}")
    return [json.loads(event) for event in events]


def ask(server: Server, request: Json) -> list[Json]:
    """Each choice's text, finish reason, token ids and log-probabilities, joined if they were streamed."""
    status, body = server.fetch(path_of(request), request)
    if status != 200:
        raise RuntimeError(f"status {status} for {request}: {body}")
    answers: dict[int, Json] = {}
    for chunk in stream_chunks(body) if request.get("stream") else [json.loads(body)]:
        for choice in chunk["choices"]:
            answer = answers.setdefault(choice["index"], {"text": "", "token_ids": [], "logprobs": {}})
            message = choice.get("message") or choice.get("delta") or {}
            answer["text"] += choice.get("text") or message.get("content") or ""
            answer["token_ids"] += choice.get("token_ids", [])
            answer["finish_reason"] = choice["finish_reason"]
            for name, values in (choice.get("logprobs") or {}).items():
                answer["logprobs"].setdefault(name, []).extend(values)
    return [answers[index] for index in sorted(answers)]


def mixed_requests(count: int, text: Callable[[int, int], str]) -> list[Json]:
    """Seeded requests of many kinds. `text(words, seed)` makes their prompts, half with a common start."""
    chance = random.Random(0)
    options: list[Json] = [
        {"top_k": 20},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"frequency_penalty": 0.5},
        {"stop": [".\n", " the"]},
        {"stream": True},
        {"n": 2},
    ]
    requests = []
    for seed in range(count):
        prompt = chance.choice(["", text(48, seed % 3)]) + text(chance.randint(1, 40), seed)
        request: Json = {"seed": seed, "max_tokens": 160 if seed % 10 == 0 else chance.randint(1, 32)}
        request["temperature"] = chance.choice([0, 0.7, 1])
        if chance.random() < 0.3:
            request |= {
                "messages": [{"role": "user", "content": prompt}],
                "logprobs": True,
                "top_logprobs": 2,
            }
        else:
            request |= {"prompt": prompt, "logprobs": 2}
        for option in options:
            request |= option if chance.random() < 0.25 else {}
        requests.append(request)
    return requests


def abandon(server: Server, request: Json) -> None:
    """Asks for a long stream, and leaves once it has begun."""
    endless = request | {"stream": True, "max_tokens": 200, "ignore_eos": True}
    with closing(server.send(path_of(request), endless)) as connection, connection.getresponse() as response:
        response.readline()


def ask_shuffled(server: Server, requests: Sequence[Json], clients: int, seed: int) -> list[list[Json]]:
    """The answers in the requests' order. One request in ten is also sent by a client that leaves."""
    chance = random.Random(seed)
    numbers = range(len(requests))
    turns = [(number, True) for number in numbers]
    turns += [(number, False) for number in chance.sample(numbers, len(requests) // 10)]
    chance.shuffle(turns)
    with ThreadPoolExecutor(clients) as pool:
        answers = {}
        departures = []
        for number, stays in turns:
            if stays:
                answers[number] = pool.submit(ask, server, requests[number])
            else:
                departures.append(pool.submit(abandon, server, requests[number]))
    for departure in departures:
        departure.result()
    return [answers[number].result() for number in numbers]
