"""`isobit chat`, from a pipe and at a terminal."""

import os
import pty
import select
import termios
import time
from pathlib import Path

import pytest
from scripted_model import ENDLESS
from serving import ask


@pytest.fixture
def chat(isobit, make_model):
    def run(lines, *flags, **options):
        command = ["chat", "--model", make_model(), "--max-tokens", 6, "--temperature", 1]
        return isobit(*command, *flags, input=lines, **options)

    return run


@pytest.fixture(scope="module")
def answers(serve, make_model):
    """What the server says to each question in turn."""
    with serve(make_model(), "--max-tokens", 6, "--seed", 0) as server:

        def converse(*questions, system=None):
            messages = [{"role": "system", "content": system}] if system else []
            for question in questions:
                messages.append({"role": "user", "content": question})
                messages.append(
                    {"role": "assistant", "content": ask(server, {"messages": messages})[0]["text"]}
                )
            return "".join(
                message["content"] + "\n" for message in messages if message["role"] == "assistant"
            )

        yield converse


def test_each_line_is_a_turn(chat, answers):
    expected = answers("the river", "a\ncafé", system="quiet")
    assert chat("the river\na\\\ncafé\n", "--system", "quiet").stdout == expected
    assert chat("\ufeffthe river\r\n\r\n \r\na\\\r\ncafé", "--system", "quiet").stdout == expected


def test_commands(chat, answers):
    expected = answers("a", system="quiet") + answers("the", system="quiet")
    assert chat("a\n/clear\nthe\n/quit\nmore\n", "--system", "quiet").stdout == expected


def test_a_full_context_forgets_the_oldest_turns_but_not_the_system_message(chat, answers):
    result = chat("a\nthe\n", "--system", "quiet", "--context", 64)
    assert "oldest 2 messages" in result.stderr
    assert result.stdout == answers("a", system="quiet") + answers("the", system="quiet")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [(b"x" * 600, b"holds 512"), ("café".encode("latin-1"), b"UTF-8"), ("a".encode("utf-16"), b"UTF-16")],
    ids=["long", "latin-1", "utf-16"],
)
def test_a_bad_line_ends_a_pipe(chat, lines, cause):
    result = chat(lines + b"\nmore\n", check=False)
    assert (result.returncode, result.stdout) == (1, b"") and cause in result.stderr


def test_stop_strings(isobit, scripted_model):
    flags = ["--model", scripted_model, "--stop", "END", "--stop", "each"]
    assert isobit("chat", *flags, input="1\n2\n").stdout == "ok \n5 € \n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_at_a_terminal(isobit, scripted_model):
    command = [
        isobit.path,
        "chat",
        "--model",
        scripted_model,
        "--context",
        str(1 << 17),
        "--draft-tokens",
        "0",
    ]
    child, terminal = pty.fork()
    if not child:
        os.execve(isobit.path, command, {**os.environ, "TERM": "xterm", "EDITRC": os.devnull})

    def awaits_keys():
        """libedit prints first, and only then listens for keys and for Ctrl-C."""
        is_asleep = Path(f"/proc/{child}/stat").read_text().split()[2] == "S"
        return is_asleep and not termios.tcgetattr(terminal)[3] & termios.ICANON

    def press(keys, then_expect):
        os.write(terminal, keys.encode())
        seen = b""
        while then_expect.encode() not in seen:
            assert select.select([terminal], [], [], 30)[0], seen
            seen += os.read(terminal, 1 << 16)
        while then_expect.endswith(("> ", "dropped")) and not awaits_keys():
            time.sleep(0.005)

    try:
        press("", "> ")
        press("é2\x1b[D\x1b[D1\x05\x7f\x7f\r", "ok END!\r\n> ")
        press("2\r", "5 € each\r\n> ")
        press("\x1b[A\x1b[A\r", "ok END!\r\n> ")
        press(f"{ENDLESS}\r", ENDLESS * 20)
        press("\x03", "\r\n> ")
        press("dropped", "dropped")
        press("\x03", "\r\n> ")
        press("/clear\r", "\r\n> ")
        press("6\r", "red?[31m\r\n> ")
        press("\x04", "\r\n")
        assert os.waitpid(child, 0)[1] == 0
    finally:
        os.close(terminal)
