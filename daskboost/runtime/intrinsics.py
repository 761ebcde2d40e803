"""The few machine operations that Numba does not spell, in portable LLVM."""

import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def element_address(context: Any, builder: Any, kind: Any, array: Any, index: Any, n_used: int = 1) -> Any:
    """Return the address of ``array.flat[index]``. If bounds are checked, `n_used` elements from there must exist."""
    view = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck and n_used:
        for element in (index, builder.add(index, _INT64(n_used - 1))):
            cgutils.do_boundscheck(context, builder, element, view.nitems)
    return builder.gep(view.data, [index])


def indexed_address(context: Any, builder: Any, signature: Any, arguments: Any, n_used: int = 1) -> Any:
    """Return the `element_address` for an intrinsic whose first arguments are a contiguous array and an index."""
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return element_address(context, builder, signature.args[0], arguments[0], index, n_used)


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of ``array.flat[index]``. The index may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            indexed_address(context, builder, signature, arguments, 0), ir.IntType(8).as_pointer()
        )
        shape = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], shape)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index), generate


def _add_lanes(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Add a tuple of int64 to ``array.flat[index : index + len(lanes)]`` with one vector instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_type = ir.VectorType(_INT64, len(lanes))
        address = builder.bitcast(
            indexed_address(context, builder, signature, arguments, len(lanes)), vector_type.as_pointer()
        )
        vector = ir.Constant(vector_type, None)
        for lane in range(len(lanes)):
            vector = builder.insert_element(vector, builder.extract_value(arguments[2], lane), _INT32(lane))
        builder.store(builder.add(builder.load(address, align=8), vector), address, align=8)

    return types.void(array, index, lanes), generate


def _load_four(_: Any, array: Any, index: Any) -> Any:
    """``array.flat[index : index + 4]`` of uint8 or uint16, as a tuple of uint64, with one load."""
    width = array.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(
            indexed_address(context, builder, signature, arguments, 4), ir.IntType(4 * width).as_pointer()
        )
        word = builder.zext(builder.load(address, align=1), _INT64) if width < 16 else builder.load(address, align=1)
        places = range(4) if sys.byteorder == "little" else range(3, -1, -1)
        values = [builder.and_(builder.lshr(word, _INT64(width * place)), _INT64(2**width - 1)) for place in places]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(types.uint64, 4)(array, index), generate


def _permute8(_: Any, source: Any, index: Any, order: Any, front: Any, back: Any, back_index: Any) -> Any:
    """Permute eight uint32 from ``source[index]`` on, by three bits of `order` for each.

    They are written from ``source[front]`` on, and in reverse from ``back[back_index]`` on.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(_INT32, 8)

        def address(array: int, position: int) -> Any:
            first = element_address(context, builder, signature.args[array], arguments[array], arguments[position], 8)
            return builder.bitcast(first, kind.as_pointer())

        values, orders = (
            builder.load(address(0, 1), align=4),
            builder.insert_element(kind(None), arguments[2], _INT32(0)),
        )
        orders = builder.shuffle_vector(orders, orders, kind(None))
        places = builder.and_(builder.lshr(orders, kind(list(range(0, 24, 3)))), kind([7] * 8))
        permuted = kind(None)
        for lane in map(_INT32, range(8)):  # LLVM knows this pattern as one permutation.
            value = builder.extract_element(values, builder.extract_element(places, lane))
            permuted = builder.insert_element(permuted, value, lane)
        builder.store(permuted, address(0, 3), align=4)
        builder.store(builder.shuffle_vector(permuted, permuted, kind(list(range(7, -1, -1)))), address(4, 5), align=4)

    return types.void(source, types.int64, types.int32, types.int64, back, types.int64), generate


def _shortened(_: Any, values: Any, like: Any) -> Any:
    """``values[: len(like)]``, of tuples. Numba slices a tuple only by a literal."""
    kind = types.UniTuple(values.dtype, len(like))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, kind, cgutils.unpack_tuple(builder, arguments[0])[: len(like)])

    return kind(values, like), generate


def _holds_bytes(_: Any, array: Any) -> Any:
    """Whether the elements are single bytes, as a constant. ``array.itemsize`` is not one to the compiler."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, array.dtype.bitwidth == 8)

    return types.boolean(array), generate


def _array_at(_: Any, like: Any, address: Any, shape: Any) -> Any:
    """A C-contiguous view of memory that someone else keeps alive, with the dtype of `like`. `shape` is int64s."""
    kind = types.Array(like.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, extents = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, arguments[2])
        strides = [_INT64(context.get_abi_sizeof(context.get_data_type(like.dtype)))]
        for extent in extents[:0:-1]:
            strides.insert(0, builder.mul(strides[0], extent))
        data = builder.inttoptr(arguments[1], array.data.type)
        context.populate_array(array, data=data, shape=extents, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    return kind(like, types.int64, shape), generate


def _offset(_: Any, array: Any, start: Any) -> Any:
    """``array[start:]`` of a contiguous vector, without the clipping that a slice spends five instructions on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.data, view.nitems = builder.gep(view.data, [arguments[1]]), builder.sub(view.nitems, arguments[1])
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return view._getvalue()

    return array(array, types.int64), generate


def _atomic_load(_: Any, array: Any, index: Any) -> Any:
    """``array[index]``, after which this thread sees all that the storing thread wrote before it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(indexed_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, index), generate


def _atomic_update(operation: str) -> Any:
    """Change ``array[index]``, an int64, in one step that publishes this thread's writes. Returns the old value."""

    def update(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = indexed_address(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, address, arguments[2], "acq_rel")

        return types.int64(array, index, types.int64), generate

    return intrinsic(update)


def _pause(_: Any) -> Any:
    """Tell the processor that this thread is spinning, so that the core's other thread gets its resources."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        hints = {"x86_64": ("llvm.x86.sse2.pause", []), "aarch64": ("llvm.aarch64.hint", [_INT32(1)])}
        machine = binding.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
        if machine in hints:
            name, operands = hints[machine]
            shape = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
            builder.call(cgutils.get_or_insert_function(builder.module, shape, name), operands)

    return types.void(), generate


def _trailing_zeros(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set in a 64-bit word, which must not be zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(word), generate


def _reinterpret(source: Any, target: Any) -> Any:
    def cast(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(cast)


prefetch: Any = intrinsic(_prefetch)
add_lanes: Any = intrinsic(_add_lanes)
permute8: Any = intrinsic(_permute8)
shortened: Any = intrinsic(_shortened)
holds_bytes: Any = intrinsic(_holds_bytes)
array_at: Any = intrinsic(_array_at)
offset: Any = intrinsic(_offset)
atomic_load: Any = intrinsic(_atomic_load)
atomic_add: Any = _atomic_update("add")
atomic_swap: Any = _atomic_update("xchg")
pause: Any = intrinsic(_pause)
yield_processor: Any = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)
load_four: Any = intrinsic(_load_four)
trailing_zeros: Any = intrinsic(_trailing_zeros)
bits_of_float64: Any = _reinterpret(types.float64, types.int64)
float64_of_bits: Any = _reinterpret(types.int64, types.float64)
bits_of_float32: Any = _reinterpret(types.float32, types.int32)
float32_of_bits: Any = _reinterpret(types.int32, types.float32)
