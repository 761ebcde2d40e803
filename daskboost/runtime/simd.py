"""Eight float32 values as one Numba value, with arithmetic.

LLVM will not vectorise a floating-point sum, since that reorders it, and it leaves short loops mostly to their scalar
tails. Spelling the lanes out fixes the order, so the result has the same bits whatever width the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from daskboost.runtime.intrinsics import indexed_address

N_LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), N_LANES)
_INDEX = ir.IntType(32)


class _Lanes(types.Type):
    pass


_LANES = _Lanes("daskboost.Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _define(operation: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    type_callable(operation)(lambda _: lambda a, b: _LANES if a == b == _LANES else None)
    lower_builtin(operation, _Lanes, _Lanes)(lambda context, builder, signature, values: emit(builder, *values))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


def _larger(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _LANES(_LANES, _LANES), generate


def _exceeds(_: Any, first: Any, second: Any) -> Any:
    """1 in the lanes where `first` is greater, else 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), _VECTOR([1.0] * N_LANES), _VECTOR(None))

    return _LANES(_LANES, _LANES), generate


def _repeated(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _VECTOR(None)
        for lane in range(N_LANES):
            vector = builder.insert_element(vector, arguments[0], _INDEX(lane))
        return vector

    return _LANES(types.float32), generate


def _sum_lanes(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = [builder.extract_element(arguments[0], _INDEX(lane)) for lane in range(N_LANES)]
        while half := len(terms) // 2:
            terms = [builder.fadd(a, b) for a, b in zip(terms[:half], terms[half:], strict=True)]
        return terms[0]

    return types.float32(_LANES), generate


def _load_lanes(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = indexed_address(context, builder, signature, arguments, N_LANES)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return _LANES(array, index), generate


def _store_lanes(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = indexed_address(context, builder, signature, arguments, N_LANES)
        builder.store(arguments[2], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(array, index, _LANES), generate


larger: Any = intrinsic(_larger)
exceeds: Any = intrinsic(_exceeds)
repeated: Any = intrinsic(_repeated)
sum_lanes: Any = intrinsic(_sum_lanes)
load_lanes: Any = intrinsic(_load_lanes)
store_lanes: Any = intrinsic(_store_lanes)
