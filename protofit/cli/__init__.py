"""The command line: options in; tables, diffs and plots out."""

import atexit
import gc


def main() -> None:
    # Modules and nets are many small objects that stay. Looking for cycles among them, on the way
    # and again on leaving, would take a fifth of the time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    from protofit.cli.app import run

    run()
