"""The fitted model."""

from typing import Any, Self

import numpy as np

from daskboost.data.schema import Schema
from daskboost.losses.objectives import objective_from
from daskboost.model.atomic import PathLike, write_atomically
from daskboost.model.forest import Forest, count_levels
from daskboost.model.format import decode, encode
from daskboost.model.rules import make_rules
from daskboost.model.tree import Round
from daskboost.model.walk import Walker


class Model:
    def __init__(self, *, schema: Schema, objective: dict[str, Any], base_margin: Any, rounds: list[Round],
                 options: dict[str, Any] | None = None, history: dict[str, Any] | None = None, best_iteration: int | None = None) -> None:
        self.schema, self.objective = schema, objective
        self.base_margin = np.array(base_margin, np.float64, ndmin=1)
        self.rounds, self.options, self.history = list(rounds), options or {}, history or {}
        self.best_iteration = best_iteration

    @property
    def n_rounds(self) -> int:
        return len(self.rounds)

    @property
    def n_outputs(self) -> int:
        return len(self.base_margin)

    def predict(self, X: Any, *, output: str = "response", n_rounds: int | None = None, base_margin: Any = None, n_jobs: int | None = None) -> Any:
        X = self.schema.encode(X)
        forest = Forest.scaled(self.rounds[:n_rounds])
        out = np.empty((len(X), self.n_outputs))
        out[:] = self.base_margin if base_margin is None else np.reshape(base_margin, out.shape)
        Walker(forest, make_rules(forest, count_levels(self.schema.levels))).add_margins(X, out)
        if output == "response":
            return objective_from(self.objective).response(out)
        return out[:, 0] if self.n_outputs == 1 else out

    def thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        """The column and the threshold of every numeric split."""
        nodes = Forest.of(self.rounds).nodes
        numeric = nodes[(nodes["feature"] >= 0) & ~nodes["is_categorical"]]
        return numeric["feature"], numeric["threshold"]

    def save(self, path: PathLike) -> None:
        write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        return encode(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**decode(content, "The model"))
