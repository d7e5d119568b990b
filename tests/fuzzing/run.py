"""Fuzzes one parser, guided by coverage. It needs the atheris package.

    python -m tests.fuzzing.run bodies|journal|importers|values SECONDS FOLDER

The shortest input for each distinct failure is left in FOLDER.
"""

import os
import random
import sys
import traceback
from pathlib import Path

import atheris

from tests.fuzzing.mutations import with_a_value_changed

with atheris.instrument_imports(include=["reflight_otel"]):
    from tests.fuzzing import targets


def mutate(data, largest, seed):
    chance = random.Random(seed)
    changed = chance.random() < 0.7 and with_a_value_changed(data, chance)
    return changed[:largest] if changed else atheris.Mutate(data, largest)


def main(name, seconds, folder):
    os.environ["REFLIGHT_DEBUG"] = "1"
    target, corpus = getattr(targets, name), Path(folder, f"corpus-{name}")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(targets.seeds()[target]):
        (corpus / str(number)).write_bytes(seed)

    def attempt(data):
        try:
            target(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kept = Path(folder, f"{name}-{type(error).__name__}-{place.name}-{place.lineno}")
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    flags = [f"-max_total_time={seconds}", "-max_len=16000", "-timeout=10"]
    words = [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", *flags]
    atheris.Setup(words, attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
