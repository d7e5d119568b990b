"""`record()`"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Final, TypeAlias

from reflight_otel.api import recorders
from reflight_otel.api.contexts import StrPath
from reflight_otel.api.sinks import sink_for
from reflight_otel.capture import faults
from reflight_otel.capture import recorder as engine
from reflight_otel.capture.flow import ASYNC, Flow
from reflight_otel.capture.identity import Identity, application_span
from reflight_otel.capture.policy import Policy
from reflight_otel.capture.run import Ending
from reflight_otel.capture.scope import Scope, current
from reflight_otel.capture.settings import Settings
from reflight_otel.compat import clients, folders
from reflight_otel.compat.folders import Folder, Totals
from reflight_otel.compat.governor import limits_of
from reflight_otel.compat.redact import rules_of
from reflight_otel.compat.session import Session
from reflight_otel.providers.calls import provider_of, response_of
from reflight_otel.providers.prices import load_prices
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, RunStatus
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Attributes, Recording, Span

Tools: TypeAlias = Mapping[str, Callable[..., Any]]

RETRIES: Final = "client_retries"
"""The setting that tells a replay, which may be given no client, how each SDK's retried."""


class Recorder(Session):
    """Records into the store, and into the run's folder."""

    mode = "record"

    def __init__(
        self,
        run_dir: StrPath,
        live_client: Any = None,
        tools: Tools | None = None,
        db_path: StrPath | None = None,
        governor: Any = None,
        agent_name: str | None = None,
        redact: Any = None,
        flight_check: bool = False,
    ) -> None:
        self.run_dir, self.agent_name, self.task = folders.absolute(run_dir), agent_name, None
        self._layout, self._ended, totals = Layout.find(), False, Totals()
        self._retries: dict[str, int | None] = {}
        self._recorder: engine.Recorder | None = None
        self._folder: Folder | None = None
        settings = self._prepare(
            Settings.from_environment().override(
                name=self.run_dir.name,
                agent=agent_name,
                discover=False,
                redact=rules_of(redact),
                governor=limits_of(governor, totals),
            )
        )
        scope: Any = current()
        if scope and not isinstance(scope.policy, engine.Recorder):
            # The program is itself being replayed, and must not go live.
            if settings.redact:
                scope.policy.use_rules(settings.redact)
        else:
            self._recorder = recorders.new_recorder(
                Identity.new(application_span()), self._layout, settings, self._describe
            )
            self._recorder.on_kill = self._on_kill
            scope = Scope(self._policy(self._recorder, settings), settings)
        super().__init__(scope, tools, self._served())
        if live_client is not None:
            self.wrap(live_client)
        if self._recorder:
            run, store = self._recorder.run, sink_for(self._layout)
            run.sink = self._folder = Folder(self.run_dir, run.identity.run_id, store, totals)
        if db_path is not None:
            faults.say_once(f"db_path is not used: runs are stored in {self._layout.root}.")
        if flight_check:
            faults.say_once("flight_check is not used: only pin() watches the network.")

    def _prepare(self, settings: Settings) -> Settings:
        recorders.prepare(settings)
        return settings

    def _policy(self, recorder: engine.Recorder, settings: Settings) -> Policy:
        return recorder

    def _served(self) -> Recording | None:
        return None

    def _describe(self) -> Attributes:
        settings = self._scope.settings.override(task=self.task or None)
        return recorders.root_attributes(settings, recorders.own_command())

    def _client_for(self, client: Any, sdk: str, flow: Flow) -> Any:
        client = clients.made(client)
        if not clients.is_genuine(client):
            client = clients.around_fake(client, sdk, flow)
        self._retries[clients.sdk_of(client) or sdk] = clients.retries_of(client)
        if self._recorder:
            shared = json.loads(str(self._describe().get(attr.RUN_SETTINGS, "{}")))
            described = json.dumps({**shared, RETRIES: self._retries})
            self._recorder.run.attributes[attr.RUN_SETTINGS] = described
        return clients.bound(client, self._here)

    def start(self, task: str) -> None:
        if self._folder and self._folder.spans:
            return
        self.task = str(task or "")
        if self._recorder and self._folder:
            self._recorder.open()
            self._folder.save()

    def end(self, status: str = "completed", final_text: str | None = None) -> None:
        """Seal the run and write its folder. Only the first ending counts."""
        if final_text is not None and not self._ended:
            self._scope.policy.set_final_text(str(final_text))
        self._finish(str(status), now=True)

    def _on_kill(self) -> None:
        self._finish(RunStatus.KILLED, now=False)

    def _finish(self, status: str, *, now: bool) -> None:
        ended, self._ended = self._ended, True
        if ended or self._recorder is None:
            return
        ending = Ending(error=recorders.ending_by(self._error).error)
        if status != RunStatus.COMPLETED:
            ending = replace(ending, status=RunStatus.ERROR)
        if status not in (RunStatus.COMPLETED, RunStatus.ERROR) and not self._recorder.kill:
            self._recorder.run.attributes[attr.RUN_ENDED_AS] = status
        self._recorder.open()
        recorders.finish(self._scope, self._recorder, ending, now=now)

    def _model_calls(self) -> list[Span]:
        spans = list(self._folder.spans.values()) if self._folder else []
        return [span for span in spans if span.kind == Kind.LLM and span.end_ns]

    @property
    def total_input_tokens(self) -> int:
        return sum(response_of(span).usage.input_tokens or 0 for span in self._model_calls())

    @property
    def total_output_tokens(self) -> int:
        return sum(response_of(span).usage.output_tokens or 0 for span in self._model_calls())

    @property
    def total_cost_usd(self) -> float | None:
        """None if a model that answered has no known price."""
        prices, total = load_prices(self._layout), 0.0
        for span in self._model_calls():
            provider, response = provider_of(span), response_of(span)
            if response.choices:
                model = prices.choose(provider, response.model, span.text(attr.MODEL))
                if (cost := prices.cost(provider, model, response.usage)) is None:
                    return None
                total += cost
        return total


class AsyncRecorder(Recorder):
    """Its `execute` and its tools are awaited."""

    _flow = ASYNC


def _starter(kind: type[Recorder]) -> Callable[..., Recorder]:
    def record(
        run_dir: StrPath,
        task: str = "",
        client: Any = None,
        tools: Tools | None = None,
        db_path: StrPath | None = None,
        governor: Any = None,
        agent_name: str | None = None,
        redact: Any = None,
        flight_check: bool = False,
    ) -> Recorder:
        """Begin a run in a folder. `end()` ends it; so do a `with` block and the process's end."""
        session = kind(run_dir, client, tools, db_path, governor, agent_name, redact, flight_check)
        session.start(task)
        return session

    return record


record = recording = _starter(Recorder)
record_async = _starter(AsyncRecorder)
