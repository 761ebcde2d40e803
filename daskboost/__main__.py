"""``python -m daskboost warm-up`` fills the cache of compiled kernels."""

import argparse
import time

from daskboost.boosting.warming import warm_up


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m daskboost")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "warm-up", help="Compile what ordinary fits and predictions need, and cache it on disk."
    )
    command.add_argument("--for-workers", action="store_true", help="Also compile what workers and paged fits need.")
    arguments, began = parser.parse_args(), time.perf_counter()
    warm_up(for_workers=arguments.for_workers)
    print(f"The kernels are compiled and cached, after {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
