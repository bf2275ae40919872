"""A child process that answers each line of JSON with one, and waits in between."""

import json
import select
import subprocess
from collections.abc import Sequence
from typing import Any


class Worker:
    def __init__(self, command: Sequence[object]) -> None:
        self.command = [str(word) for word in command]
        self.child = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.communicate()

    def ask(self, request: object, timeout: float = 60) -> Any:
        assert self.child.stdin and self.child.stdout
        print(json.dumps(request, default=str), file=self.child.stdin, flush=True)
        if not select.select([self.child.stdout], [], [], timeout)[0]:
            self.child.kill()
            raise subprocess.TimeoutExpired(self.command, timeout)
        if answer := self.child.stdout.readline():
            return json.loads(answer)
        raise subprocess.CalledProcessError(self.child.wait(), self.command)
