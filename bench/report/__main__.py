"""Writes what bench/results holds into the marked blocks of the README and the docs, and draws their plots."""

import argparse
import sys

from bench.report import pages


def main() -> int:
    argparse.ArgumentParser(prog="python -m bench.report", description=__doc__).parse_args()
    try:
        pages.update(pages.ROOT)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
