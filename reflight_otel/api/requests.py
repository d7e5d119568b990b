"""A server's run for each request."""

import os
from dataclasses import replace
from functools import cache

from reflight_otel.api import recorders
from reflight_otel.capture.identity import Identity, application_span
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.run import Ending
from reflight_otel.capture.scope import Scope, process_scope
from reflight_otel.instrument import servers
from reflight_otel.schemas.attributes import RunStatus
from reflight_otel.schemas.layout import Layout


@cache
def install() -> None:
    layout = Layout.find()
    servers.install(lambda outer, name: _begin(outer, name, layout))


def _begin(outer: Scope, name: str, layout: Layout) -> tuple[Scope, servers.End] | None:
    """A boundary that the user drew stands, and a server inside a tool is part of that tool."""
    whole = process_scope()
    by_default = outer.one_of_many or (whole is not None and whole.policy is outer.policy)
    if not (by_default and isinstance(outer.policy, Recorder)) or outer.within:
        return None
    settings = outer.settings
    named = replace(
        settings, name=settings.name or name, agent=settings.agent or os.getenv("OTEL_SERVICE_NAME")
    )
    recorder = recorders.new_recorder(
        Identity.new(application_span()),
        layout,
        settings,
        lambda: recorders.root_attributes(named, None),
    )
    scope = Scope(recorder, settings, one_of_many=True)

    def end(error: BaseException | None, failed: bool) -> None:
        ending = (
            Ending(status=RunStatus.ERROR) if failed and not error else recorders.ending_by(error)
        )
        recorders.finish(scope, recorder, ending)

    return scope, end
