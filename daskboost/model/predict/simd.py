"""The two vector operations behind `sweep`, in portable LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK_ROWS = 256  # rows routed at once: eight AVX2 registers
FAN_OUT = 16  # keys compared at once

# The columns of one step. All but PLANE hold one byte four times, so that spreading it over a vector is a plain load.
PLANE, MASK, LIMIT, FIRST_LEAF, RIGHT_LEAF = range(5)
STEP_WIDTH = 5

_LANES = 64  # One vector of BLOCK lanes makes LLVM spill registers; several of this width do not.
_BYTES = ir.VectorType(ir.IntType(8), _LANES)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _data(context: Any, builder: Any, signature: Any, arguments: Any, position: int) -> Any:
    return context.make_array(signature.args[position])(context, builder, arguments[position]).data


def _spread(builder: Any, value: Any, n_lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, n_lanes), None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, n_lanes), None))


def _load(builder: Any, data: Any, index: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(data, [index]), vector_type.as_pointer()), align=1)


def _count_below(_: Any, keys: Any, start: Any, value: Any) -> Any:
    """How many of ``keys[start : start + FAN_OUT]`` are below `value`, which has their type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _spread(builder, arguments[2], FAN_OUT)
        some_keys = _load(builder, _data(context, builder, signature, arguments, 0), arguments[1], values.type)
        below = builder.bitcast(builder.fcmp_ordered("<", some_keys, values), ir.IntType(FAN_OUT))
        return builder.ctpop(builder.zext(below, _INT64))

    return types.int64(keys, types.int64, keys.dtype), generate


def _route_block(_: Any, planes: Any, steps: Any, tables: Any, leaves: Any) -> Any:
    """Write the leaf of each of BLOCK rows, counted from the left, to `leaves`. Parents come first in `steps`::

        leaves[:] = 0
        for step in steps:
            goes_right = (planes[step[PLANE] :][:BLOCK] & step[MASK]) > step[LIMIT]    # as signed bytes
            leaves[goes_right & (leaves == step[FIRST_LEAF])] = step[RIGHT_LEAF]

    The loop is in here so that `leaves` stays in registers. Masks are skipped if `tables` is None.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        plane_data, step_data, leaf_data = (_data(context, builder, signature, arguments, i) for i in (0, 1, 3))
        n_steps = builder.extract_value(context.make_array(steps)(context, builder, arguments[1]).shape, 0)
        starts = [_INT64(start) for start in range(0, BLOCK_ROWS, _LANES)]
        states = [cgutils.alloca_once_value(builder, ir.Constant(_BYTES, None)) for _ in starts]
        with cgutils.for_range(builder, n_steps) as loop:
            step = builder.gep(step_data, [builder.mul(loop.index, _INT64(STEP_WIDTH))])
            words = [builder.load(builder.gep(step, [_INT64(column)])) for column in range(STEP_WIDTH)]
            lanes = [builder.bitcast(_spread(builder, word, _LANES // 4), _BYTES) for word in words]
            plane = builder.gep(plane_data, [builder.zext(words[PLANE], _INT64)])
            for start, state in zip(starts, states, strict=True):
                codes, current = _load(builder, plane, start, _BYTES), builder.load(state)
                if tables != types.none:
                    codes = builder.and_(codes, lanes[MASK])
                is_here = builder.icmp_signed("==", current, lanes[FIRST_LEAF])
                moves = builder.and_(is_here, builder.icmp_signed(">", codes, lanes[LIMIT]))
                builder.store(builder.select(moves, lanes[RIGHT_LEAF], current), state)
        for start, state in zip(starts, states, strict=True):
            builder.store(builder.load(state), builder.bitcast(builder.gep(leaf_data, [start]), _BYTES.as_pointer()), 1)

    return types.void(planes, steps, tables, leaves), generate


count_below: Any = intrinsic(_count_below)
route_block: Any = intrinsic(_route_block)
