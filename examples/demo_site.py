"""Builds a static timeline from the examples' runs and the gate's scenarios. No key, no network."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent


def run(folder, *words, status=0):
    """Some of the examples are meant to fail, and `status` says so."""
    print(f"{folder}: {' '.join(words)}", file=sys.stderr)
    done = subprocess.run(words, cwd=EXAMPLES / folder, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{done.stdout}{done.stderr}It ended with {done.returncode}, not {status}.")


def record(folder, name, *flags, status=0):
    words = ("reflight", "record", "--name", name, *flags, "--", "python", "agent.py")
    run(folder, *words, status=status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="site", help="the folder to write (default: site)")
    parser.add_argument("-n", default="5", help="attempts at each scenario (default: 5)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        # A store of its own, so that none of your runs ends up in the site.
        os.environ["REFLIGHT_DIR"] = store
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        run("gate", "reflight", "gate", ".", "-n", options.n, "-j", "0", status=1)
        record("runaway", "runaway", "--max-cost", "0.50", status=1)
        for name in ("monday-morning", "monday-noon"):
            record("wrong_day", name)
        check = ("check", "wednesday.yaml", "monday-morning", "monday-noon")
        run("wrong_day", "reflight", *check, status=1)
        record("promote_fix_pass", "refund")
        run("flaky_fleet", "python", "fleet.py")
        sys.exit(subprocess.call(["reflight", "export-static", "--out", options.out, "-n", "0"]))


if __name__ == "__main__":
    main()
