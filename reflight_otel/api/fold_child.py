"""The short-lived process that folds for one that is recording."""

import gc
import sys
from pathlib import Path

from reflight_otel.api.access import fold_now
from reflight_otel.api.notices import notify
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.store.database import Held


def main(root: str) -> None:
    layout = Layout(Path(root))
    try:
        fold_now(layout)
    except Held:
        pass  # An open SQL shell is no fault, and readers see the journals meanwhile.
    except ReflightError as error:
        notify(f"{error}. The recording is safe in {layout.journals}")


if __name__ == "__main__":
    gc.set_threshold(200_000)  # A batch is many small objects, with no cycles among them.
    main(sys.argv[1])
    gc.freeze()  # The agent's exit waits for this one, which need not collect every module.
