"""The sandboxes, by the names that `--sandbox` takes."""

from typing import Final

from reflight_otel.harness.sandboxes.base import Sandbox
from reflight_otel.harness.sandboxes.bwrap import BwrapSandbox
from reflight_otel.harness.sandboxes.e2b import E2BSandbox
from reflight_otel.harness.sandboxes.local import LocalSandbox

SANDBOXES: Final[dict[str, type[Sandbox]]] = {
    "local": LocalSandbox,
    "bwrap": BwrapSandbox,
    "e2b": E2BSandbox,
}
