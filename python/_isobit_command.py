"""The `isobit` that pip installs. It becomes the C command at once, unless the arguments need Python.

It is outside the package so that it starts without importing NumPy or reading the headers.
"""

import os
import signal
import sys


def find_command() -> str:
    here = os.path.dirname(os.path.realpath(__file__))
    installed = os.path.join(here, "isobit/bin/isobit")
    return installed if os.path.exists(installed) else os.path.join(here, "../build/isobit")


def find_options(arguments: list[str], *names: str) -> list[tuple[int, int, str]]:
    """Where each such option starts and ends, and its value."""
    found = []
    for index, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") not in names:
            continue
        if equals:
            found.append((index, index + 1, value))
        elif index + 1 < len(arguments):
            found.append((index, index + 2, arguments[index + 1]))
    return found


def convert_data(arguments: list[str]) -> None:
    """Replaces Parquet files and hub names with files that the C command reads."""
    for start, end, value in find_options(arguments, "--data", "--dataset-name", "--eval-data"):
        if value.lower().endswith(".parquet") or not os.path.isfile(value):
            from isobit._rows import as_path

            flag = arguments[start].partition("=")[0] + "=" if end == start + 1 else ""
            arguments[end - 1] = flag + os.fspath(as_path(value))


def run(arguments: list[str]) -> int:
    if arguments[:1] == ["export"]:
        from isobit._commands import export_command

        return export_command(arguments[1:])
    if arguments[:1] in (["train"], ["score"], ["data"], ["verify"]):
        convert_data(arguments)
    reports = find_options(arguments, "--report-to") if arguments[:1] == ["train"] else []
    outs = find_options(arguments, "--out", "--output-dir")
    if reports and outs and "--help" not in arguments:
        from isobit._commands import train_and_report

        for start, end, _ in reversed(reports):
            del arguments[start:end]
        return train_and_report([find_command(), *arguments], ",".join(r[2] for r in reports), outs[-1][2])
    # Python ignores these two, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(find_command(), ["isobit", *arguments])


def main() -> int:
    try:
        return run(sys.argv[1:])
    except (ImportError, OSError, ValueError, RuntimeError, MemoryError) as error:
        print(f"isobit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
