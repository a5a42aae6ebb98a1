"""Runs a test against a stand-in for the NVIDIA driver's library.

    @on_stand_in
    def test_something(cuda: StandInDriver, any_fixture):
        launcher(CudaDriver(0, lambda: 0), [cpu_tensor, ...])   # the kernel runs, on the emulator
        assert cuda.launches[0].grid == (4, 1, 1)

A library cannot be unloaded, and boxlift holds its contexts and modules for the life of the process. So
each test runs in a forked child, which also gives it a driver that nothing has touched.
"""

import atexit
import ctypes
import functools
import inspect
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 300


@functools.cache
def has_real_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def library() -> Path:
    """Builds the library, or skips the calling test."""
    if sys.platform != "linux":
        pytest.skip("the stand-in driver needs Linux")
    if has_real_driver():
        pytest.skip("a real NVIDIA driver is installed, and would be found instead of the stand-in")
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver is built with cc, which is not installed")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
    return path


def install(path: Path | str):
    """Makes a new stand-in this process's driver, for good. The loader matches it by its soname."""
    from support.stand_in_driver import StandInDriver

    cuda = StandInDriver()
    resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(cuda.resolve)
    ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "stand_in_resolve").value = ctypes.cast(
        resolve, ctypes.c_void_p
    ).value
    _installed.append(resolve)
    return cuda


_installed: list[object] = []


def run_on_stand_in(body: Callable[..., object]) -> None:
    """Calls `body` with a new `StandInDriver` in a child process, and fails the test if it raises."""
    path = library()
    # Imported once here, rather than in every child. Neither import loads a driver.
    import cuda.bindings.driver  # noqa: F401
    import support.stand_in_driver  # noqa: F401

    run_forked(lambda: _run_installed(body, path))


def on_stand_in(test: Callable[..., None]) -> Callable[..., None]:
    """Decorates a test whose first parameter is the `StandInDriver`. The others are pytest's."""

    @functools.wraps(test)
    def wrapper(*arguments: object, **keywords: object) -> None:
        run_on_stand_in(lambda cuda: test(cuda, *arguments, **keywords))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper


def run_forked(body: Callable[[], object]) -> None:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(body, sender))
    child.start()
    sender.close()
    try:
        failure = receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else "the child process hung"
    except EOFError:
        child.join()
        failure = f"the child process died with exit code {child.exitcode}"
    finally:
        child.kill()
        child.join()
        receiver.close()
    if failure:
        pytest.fail(failure, pytrace=False)


def _report(body: Callable[[], object], sender: Connection) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    failure = None
    try:
        body()
    except BaseException:  # pytest's own failures are no Exception
        failure = traceback.format_exc()
    sys.stdout.flush()
    sender.send(failure)


def _run_installed(body: Callable[..., object], path: Path) -> None:
    cuda = install(path)
    try:
        body(cuda)
    finally:
        if cuda.crashes:
            raise cuda.crashes[0]
