"""Cases to attempt, in a project's folder."""

import os
import textwrap

from reflight_otel.harness.attempt_specs import first_spec
from reflight_otel.harness.attempts import run_attempt
from reflight_otel.harness.cases import load_case
from reflight_otel.harness.sandboxes.base import SandboxOptions
from reflight_otel.schemas.layout import Layout


def case_in(project, text):
    return load_case(project.write("case.yaml", textwrap.dedent(text)))


def attempt(project, text, *, model=None, sandbox="local", **options):
    chosen = SandboxOptions(sandbox, **options)
    return run_attempt(
        first_spec(case_in(project, text), model, chosen, project.path, Layout.find())
    )


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True
