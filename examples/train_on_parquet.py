"""Train on a Parquet file or folder on a local cluster, with early stopping.

Strings, categories, dates and missing values need no preparation. The label must be a number or a boolean.
"""

import argparse

import dask.dataframe as dd
from distributed import Client, LocalCluster

import daskboost


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a Parquet file, or a folder of them")
    parser.add_argument("--target", default="target", help="the label's column (default: %(default)s)")
    parser.add_argument("--objective", default="binary:logistic", help="the loss (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=1000, help="the most rounds (default: %(default)s)")
    parser.add_argument("--save", metavar="PATH", help="where to write the model")
    return parser, parser.parse_args()


def main():
    parser, arguments = parse_arguments()
    table = dd.read_parquet(arguments.path)
    if arguments.target not in table.columns:
        parser.error(f"there is no column {arguments.target!r}. Give one of these as --target: {list(table.columns)}")
    training, validation = (
        (part.drop(columns=arguments.target), part[arguments.target])
        for part in table.random_split([0.8, 0.2], random_state=0)
    )

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        model = daskboost.train(
            *training,
            objective=arguments.objective,
            n_estimators=arguments.rounds,
            eval_set=[validation],
            early_stopping_rounds=20,
            verbose=25,
        )

    print(model)
    for metric, values in model.history["valid_0"].items():
        print(f"Validation {metric}: {values[model.n_rounds - 1]:.4f} after {model.n_rounds} of {len(values)} rounds")
    if arguments.save:
        model.save(arguments.save)


if __name__ == "__main__":  # Worker processes import this file.
    main()
