"""A case file as a pytest item."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from reflight_otel.api.warm.pool import warm_pythons
from reflight_otel.harness.assertions.custom import importable, load_callable
from reflight_otel.harness.bench import Bench
from reflight_otel.harness.cases import Case, is_case_file, load_case
from reflight_otel.harness.runner import LIVE_RUNS, Live, run_case
from reflight_otel.pytest_plugin.places import store_of
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.terminal import printable

_ADVICE = "After a change that you meant, run the agent live with: pytest --reflight-refresh"
_WARM = pytest.StashKey[ExitStack]()
_SESSION_SETTINGS = ("reflight_agent", "reflight_client_factory", "reflight_tools_factory")


def collector_for(
    parent: pytest.Collector, path: Path, *, is_expected: bool
) -> pytest.Collector | None:
    if not is_case_file(path, if_unreadable=is_expected):
        return None
    return CaseFile.from_parent(parent, path=path)


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        """A broken file fails as a test. As a collection error it would stop the whole suite."""
        here = self.config.invocation_params.dir
        try:
            case = load_case(self.path)
        except ReflightError as error:
            yield CaseItem.from_parent(self, name=self.path.stem, case=error)
            return
        if self.path.is_relative_to(here):
            short = str(self.path.relative_to(here))
            places = (
                replace(a, place=a.place.replace(str(self.path), short)) for a in case.assertions
            )
            case = replace(case, assertions=tuple(places))
        yield CaseItem.from_parent(self, name=printable(" ".join(case.name.split())), case=case)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case | ReflightError, **others: Any) -> None:
        super().__init__(**others)
        self._case = case
        self.add_marker("reflight")

    def runtest(self) -> None:
        if isinstance(self._case, ReflightError):
            raise self._case
        config, case = self.config, self._case
        _stay_warm(config)
        bench, live = Bench.at(config.rootpath, store_of(config)), _live(config)
        if case.command or case.agent or not config.getini("reflight_agent"):
            result = run_case(case, bench, live)
        else:
            from reflight_otel.compat.testing import SessionDriver

            with importable(config.rootpath):
                names = map(config.getini, _SESSION_SETTINGS)
                functions: list[Any] = [load_callable(name) if name else None for name in names]
                driver = SessionDriver(*functions)
                live = _live(config, anyway=driver.client_factory is not None)
                result = run_case(case, replace(bench, driver=driver), live)
        self.user_properties.append(("reflight_mode", result.mode))
        if result.state == "skipped":
            pytest.skip(result.notes[0])
        if result.run_ids or result.notes:
            runs = [f"live runs: {' '.join(i[:8] for i in result.run_ids)}"] * bool(result.run_ids)
            said = "\n".join(map(printable, (*result.notes, *runs)))
            self.add_report_section("call", "reflight", said)
        if not result.passed:
            advice = [_ADVICE] * (live is None and case.recording is not None)
            raise ReflightError("\n".join((*result.failures, *advice)))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ReflightError):
            return printable(str(excinfo.value))
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"agent case {self.name}"


def _stay_warm(config: pytest.Config) -> None:
    if _WARM not in config.stash:
        stack = config.stash[_WARM] = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(warm_pythons())


def _live(config: pytest.Config, *, anyway: bool = False) -> Live | None:
    refresh, runs = config.getoption("reflight_refresh"), config.getoption("reflight_runs")
    if not (anyway or refresh or config.getoption("reflight_live")):
        return None
    return Live(runs=LIVE_RUNS if runs is None else runs, refresh=refresh)
