"""Gives the suites their session: that of `recipe bench`, or under plain pytest one for every target."""

from contextlib import contextmanager

import pytest

from rl_recipes.base.problems import Refused
from rl_recipes.tools.bench.session import Session


def session_of(config):
    for plugin in config.pluginmanager.get_plugins():
        if isinstance(plugin, Session):
            return plugin
    config.pluginmanager.register(Session())
    return session_of(config)


def pytest_generate_tests(metafunc):
    if "runnable" in metafunc.fixturenames:
        jobs = session_of(metafunc.config).jobs
        metafunc.parametrize("runnable", jobs, ids=[f"{job.recipe}-{job.target}" for job in jobs])


@pytest.fixture(scope="session")
def session(pytestconfig):
    return session_of(pytestconfig)


@pytest.fixture
def measuring(session, runnable, benchmark):
    """`Session.measuring`, which also fails the test on a refusal, a failure or a regression."""

    @contextmanager
    def measure(name, workload):
        known = len(session.problems)
        try:
            with session.measuring(runnable, name, workload) as found:
                yield found
            benchmark.extra_info.update(session.verdicts[-1].result.figures)
        except Refused:
            pass  # The session has its problems.
        if problems := session.problems[known:]:
            pytest.fail("\n".join(map(str, problems)), pytrace=False)

    return measure
