"""Runs the `boxlift` command, FileCheck and LLVM's mlir-opt for a test. Only the last needs a process."""

import io
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import Options
from filecheck.parser import Parser

from boxlift.cli import main

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def boxlift(*arguments: object, stdin: str | bytes = "") -> Outcome:
    data = stdin.encode() if isinstance(stdin, str) else stdin
    out, err = io.BytesIO(), io.StringIO()
    text_out = io.TextIOWrapper(out, "utf-8", write_through=True)
    with (
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(data))),
        redirect_stdout(text_out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(int(ended.value.code or 0), out.getvalue().decode(errors="replace"), err.getvalue())


def succeeds(*arguments: object, stdin: str | bytes = "") -> str:
    outcome = boxlift(*arguments, stdin=stdin)
    assert outcome.status == 0, outcome.err
    return outcome.out


def fails(*arguments: object, stdin: str | bytes = "") -> str:
    """The error, which must be the input's fault and not boxlift's."""
    outcome = boxlift(*arguments, stdin=stdin)
    assert outcome.status != 0, outcome.out
    assert "bug in boxlift" not in outcome.err and "Traceback" not in outcome.err, outcome.err
    return outcome.err


def file_check(path: Path, text: str, prefix: str = "CHECK") -> None:
    options = Options(str(path), check_prefixes=[prefix])
    report = io.StringIO()
    with redirect_stdout(report), redirect_stderr(report):
        status = Matcher(options, FInput("output", text), Parser.from_opts(options)).run()
    assert status == 0, report.getvalue()


def mlir_opt(*flags: str, stdin: str, version: int = 19) -> subprocess.CompletedProcess[str]:
    if (program := shutil.which(f"mlir-opt-{version}")) is None:
        pytest.skip(f"mlir-opt-{version} is not installed (Debian's mlir-{version}-tools)")
    return subprocess.run([program, *flags], input=stdin, capture_output=True, text=True)
