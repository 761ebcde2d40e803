"""Time training beside other libraries, from raw input to fitted model."""

import argparse
import fnmatch
import time
from dataclasses import replace
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks import report
from benchmarks.harness import race
from benchmarks.problems import REAL_DATA, Source
from benchmarks.workloads import HEADLINE, WORKLOADS

START_UP = "start-up"


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", help="parts of the rows' names, where * is a wildcard; none: the manual's rows")
    add("--skip", nargs="+", default=[], metavar="ROW", help="rows to leave out")
    add("--list", action="store_true", help="print the chosen rows' names and stop")
    add("--report", type=Path, metavar="PAGE", help="put the stored results in this Markdown page and stop")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="contenders, by whole name; * is a wildcard")
    add("--repeats", type=int, default=3, help="the runs of each contender that could win")
    add("--margin", type=float, default=1.2, help="stop a peer after this many times the fastest accurate one's time")
    add("--rounds", type=int, help="boosting rounds, in place of each row's own")
    add("--scale", type=float, default=1.0, help="a factor on the number of rows of data")
    add("--threads", type=int, default=CPU_COUNT, help="for every library, on the rows that have no cluster")
    add("--seed", type=int, default=0, help="of the synthetic data and the splits")
    add("--data", type=Path, default=REAL_DATA, help="the folder of real data sets")
    add("--results", type=Path, default=report.RESULTS, help="where results accumulate")
    arguments = parser.parse_args()
    names = [workload.name for workload in WORKLOADS] + [START_UP]
    for pattern in arguments.rows:
        if not any(_matches(name, [pattern]) for name in names):
            parser.error(f"no row matches {pattern!r}; see --list")
    chosen = [name for name in names if _matches(name, arguments.rows)] or HEADLINE
    arguments.rows = [name for name in chosen if not _matches(name, arguments.skip)]
    return arguments


def _matches(name, patterns):
    return any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)


def run_row(name, arguments):
    from benchmarks import training  # It imports every peer, which takes seconds.

    settings = {"threads": arguments.threads, "seed": arguments.seed}
    if name == START_UP:
        contenders = training.start_up_contenders()
    else:
        workload = next(workload for workload in WORKLOADS if workload.name == name)
        if arguments.rounds:
            workload = replace(workload, changes=workload.changes | {"n_estimators": arguments.rounds})
        try:
            problem = workload.problem(Source(arguments.seed, arguments.scale, arguments.data))
        except FileNotFoundError as error:
            print(f"  skipped: {error}")
            return
        settings["size"] = "{:,} × {:,}, {}".format(*problem.X.shape, workload.options["n_estimators"])
        contenders = training.contenders_for(workload, problem, arguments.threads)
    contenders = [c for c in contenders if any(fnmatch.fnmatch(c.name.lower(), p.lower()) for p in arguments.only)]
    if name != START_UP and any(contender.is_ours for contender in contenders):
        training.load_kernels(workload, problem, arguments.threads)
    outcomes = race(contenders, arguments.repeats, arguments.margin)
    report.record(arguments.results, name, settings, outcomes)


def stored_rows(arguments):
    rows = report.load(arguments.results)
    return {name: rows[name] for name in arguments.rows if name in rows}


def main():
    arguments = parse_arguments()
    if arguments.list:
        print("\n".join(arguments.rows))
    elif arguments.report:
        report.write_page(stored_rows(arguments), arguments.report)
    else:
        start = time.perf_counter()
        for name in arguments.rows:
            print(f"{name} (at {time.perf_counter() - start:.0f} s)", flush=True)
            run_row(name, arguments)
        rows = stored_rows(arguments)
        print(f"\n{report.peer_table(rows)}\n\n{report.summary_table(rows)}")


if __name__ == "__main__":
    main()
