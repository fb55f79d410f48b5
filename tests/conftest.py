import compileall
import gc
import os
import signal

import pytest
from hypothesis import settings

# In the tests and all that they start. Idle threads of BLAS spin, and so starve other tests.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

# A script's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile Fedbus anew."""
    for package in (config.rootpath / "fedbus", *config.rootpath.glob("*/fedbus_*/")):
        compileall.compile_dir(package, quiet=1)


def pytest_collection_finish():
    """Or each full garbage collection would walk PyTorch and all else that the tests import."""
    gc.freeze()
    gc.set_threshold(10_000)


def fail_if_skipped(report):
    """CI installs every tool, so a test that it skips has been lost."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
