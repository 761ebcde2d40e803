"""The two vector operations with which blocks of rows are quantized and routed, in portable LLVM."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from daskboost.runtime.intrinsics import element_address, indexed_address

BLOCK_ROWS = 256  # Rows that are routed at once: eight AVX2 registers.
FAN_OUT = 16  # Keys that are compared at once.

# A split as `route_block` tests it. All fields but the first hold one byte four times, so that spreading that byte over
# a vector is a plain load.
_TEST_FIELDS = "codes_start", "mask", "limit", "first_exit", "right_exit"
SPLIT_TEST = np.dtype([(name, np.uint32) for name in _TEST_FIELDS], align=True)

_LANES = 64  # One vector of BLOCK_ROWS lanes makes LLVM spill registers; several of this width do not.
_BYTES = ir.VectorType(ir.IntType(8), _LANES)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _spread(builder: Any, value: Any, n_lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, n_lanes), None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, n_lanes), None))


def _count_below(_: Any, keys: Any, start: Any, value: Any) -> Any:
    """Return how many of ``keys[start : start + FAN_OUT]`` are below `value`, which has their type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _spread(builder, arguments[2], FAN_OUT)
        address = indexed_address(context, builder, signature, arguments, FAN_OUT)
        some_keys = builder.load(builder.bitcast(address, values.type.as_pointer()), align=1)
        below = builder.bitcast(builder.fcmp_ordered("<", some_keys, values), ir.IntType(FAN_OUT))
        return builder.ctpop(builder.zext(below, _INT64))

    return types.int64(keys, types.int64, keys.dtype), generate


def _route_block(_: Any, codes: Any, tests: Any, tables: Any, exits: Any) -> Any:
    """Write to `exits` the exit node of each of BLOCK_ROWS rows, counted from the left. Parents come first in `tests`::

        exits[:] = 0
        for test in tests:
            goes_right = (codes[test.codes_start :][:BLOCK_ROWS] & test.mask) > test.limit    # as signed bytes
            exits[goes_right & (exits == test.first_exit)] = test.right_exit

    The loop is in here so that `exits` stays in registers. Masks are skipped if `tables` is None.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code_array, test_array, _, exit_array = arguments

        def vectors_at(kind: Any, array: Any, start: Any) -> list[Any]:
            first = element_address(context, builder, kind, array, start, BLOCK_ROWS)
            vectors = builder.bitcast(first, _BYTES.as_pointer())
            return [builder.gep(vectors, [_INT64(i)]) for i in range(BLOCK_ROWS // _LANES)]

        targets = vectors_at(exits, exit_array, _INT64(0))
        states = [cgutils.alloca_once_value(builder, ir.Constant(_BYTES, None)) for _ in targets]
        with cgutils.for_range(builder, context.make_array(tests)(context, builder, test_array).nitems) as loop:
            test = builder.bitcast(
                element_address(context, builder, tests, test_array, loop.index), _INT32.as_pointer()
            )
            words = {name: builder.load(builder.gep(test, [_INT64(i)])) for i, name in enumerate(_TEST_FIELDS)}
            sources = vectors_at(codes, code_array, builder.zext(words.pop("codes_start"), _INT64))
            lanes = {name: builder.bitcast(_spread(builder, word, _LANES // 4), _BYTES) for name, word in words.items()}
            for source, state in zip(sources, states, strict=True):
                some_codes, current = builder.load(source, align=1), builder.load(state)
                if tables != types.none:
                    some_codes = builder.and_(some_codes, lanes["mask"])
                is_here = builder.icmp_signed("==", current, lanes["first_exit"])
                moves = builder.and_(is_here, builder.icmp_signed(">", some_codes, lanes["limit"]))
                builder.store(builder.select(moves, lanes["right_exit"], current), state)
        for target, state in zip(targets, states, strict=True):
            builder.store(builder.load(state), target, align=1)

    return types.void(codes, tests, tables, exits), generate


count_below: Any = intrinsic(_count_below)
route_block: Any = intrinsic(_route_block)
