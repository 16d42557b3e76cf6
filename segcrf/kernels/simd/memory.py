"""Vector loads and stores: views of arrays, register arrays, masked loads, gathers and prefetching."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from segcrf.kernels.simd.conversions import emit_conversion
from segcrf.kernels.simd.vector_types import INT32, VECTOR_WIDTH, Vector, VectorView


@intrinsic(prefer_literal=True)
def view_vectors(typing_context: Any, array: Any, lane_count: Any) -> Any:
    """View the C-contiguous `array` as consecutive vectors: item `i` is ``array.reshape(-1, lane_count)[i]``."""
    return _define_view(array, lane_count, is_sliding=False)


@intrinsic(prefer_literal=True)
def view_sliding_vectors(typing_context: Any, array: Any, lane_count: Any) -> Any:
    """View the C-contiguous `array` as overlapping vectors: item `i` is ``array.ravel()[i : i + lane_count]``."""
    return _define_view(array, lane_count, is_sliding=True)


def _define_view(array_type: Any, lane_count: Any, is_sliding: bool) -> Any:
    """Return the signature and the code generator of an intrinsic that wraps an array in a `VectorView`."""
    if not (isinstance(lane_count, types.IntegerLiteral) and array_type.layout == "C"):
        return None
    stride = 1 if is_sliding else lane_count.literal_value
    view_type = VectorView(array_type, lane_count.literal_value, stride)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.nrt.incref(builder, array_type, args[0])  # the view keeps the array alive
        return cgutils.make_anonymous_struct(builder, [args[0]])

    return view_type(array_type, lane_count), generate_code


@intrinsic(prefer_literal=True)
def allocate_registers(typing_context: Any, index_tuple: Any, lane_count: Any) -> Any:
    """Return a view of ``len(index_tuple)`` uninitialized float32 vectors on the stack.

    The count is given as a tuple because a tuple's length is a compile-time constant. LLVM unrolls loops over that
    length, and then keeps the vectors in registers.
    """
    return _define_registers(types.float32, index_tuple, lane_count)


@intrinsic(prefer_literal=True)
def allocate_int_registers(typing_context: Any, index_tuple: Any, lane_count: Any) -> Any:
    """Return a view of int32 vectors on the stack, as `allocate_registers` does for float32."""
    return _define_registers(types.int32, index_tuple, lane_count)


def _define_registers(dtype: Any, tuple_type: Any, lane_count: Any) -> Any:
    """Return the signature and the code generator of an intrinsic that allocates vectors of `dtype` on the stack."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    view_type = VectorView(dtype[::1], lane_count.literal_value, stride=lane_count.literal_value)
    vector_count = len(tuple_type)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        storage_type = ir.ArrayType(context.get_value_type(view_type.vector_type), vector_count)
        storage = cgutils.alloca_once(builder, storage_type)
        # A view reads only `data` and `nitems`. The other fields stay zero, which disables reference counting.
        array_pointer = cgutils.alloca_once(builder, context.get_value_type(view_type.array_type), zfill=True)
        array = context.make_array(view_type.array_type)(context, builder, ref=array_pointer)
        array.data = builder.bitcast(storage, array.data.type)
        array.nitems = array.nitems.type(vector_count * view_type.stride)
        return cgutils.make_anonymous_struct(builder, [builder.load(array_pointer)])

    return view_type(tuple_type, lane_count), generate_code


def _emit_item_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Generate the IR for the address of ``view[index]``, where `args` starts with the view and the index."""
    view_type, index_type = signature.args[:2]
    array = context.make_array(view_type.array_type)(context, builder, builder.extract_value(args[0], 0))
    index = context.cast(builder, args[1], index_type, types.intp)
    first_element = builder.mul(index, index.type(view_type.stride))
    if context.enable_boundscheck:
        last_element = builder.add(first_element, index.type(view_type.vector_type.lane_count - 1))
        cgutils.do_boundscheck(context, builder, first_element, array.nitems)
        cgutils.do_boundscheck(context, builder, last_element, array.nitems)
    pointer_type = context.get_value_type(view_type.vector_type).as_pointer()
    return builder.bitcast(builder.gep(array.data, [first_element]), pointer_type)


@type_callable(operator.getitem)
def _infer_load_type(typing_context: Any) -> Any:
    return lambda view, index: view.vector_type if isinstance(view, VectorView) else None


@lower_builtin(operator.getitem, VectorView, types.Integer)
def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_emit_item_pointer(context, builder, signature, args), align=1)


@type_callable(operator.setitem)
def _infer_store_type(typing_context: Any) -> Any:
    return lambda view, index, value: types.none if isinstance(view, VectorView) else None


@lower_builtin(operator.setitem, VectorView, types.Integer, types.Any)
def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view_type, _, value_type = signature.args
    value = emit_conversion(context, builder, args[2], value_type, view_type.vector_type)
    builder.store(value, _emit_item_pointer(context, builder, signature, args), align=1)
    return context.get_dummy_value()


@intrinsic
def load_masked(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Load ``array[row, column : column + VECTOR_WIDTH]``, with zeros in the lanes past the end of the row.

    `array` is 2-D, and each of its rows must be contiguous.
    """
    result_type = Vector(array.dtype, VECTOR_WIDTH)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        row_index = context.cast(builder, args[1], signature.args[1], types.intp)
        column_index = context.cast(builder, args[2], signature.args[2], types.intp)
        pointer = cgutils.get_item_pointer(context, builder, array, source, [row_index, column_index])
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, row_index, builder.extract_value(source.shape, 0))

        remaining_columns = builder.sub(builder.extract_value(source.shape, 1), column_index)
        lane_limit = emit_conversion(context, builder, remaining_columns, types.intp, Vector(types.int32, VECTOR_WIDTH))
        mask = builder.icmp_signed("<", lane_limit.type(list(range(VECTOR_WIDTH))), lane_limit)

        llvm_type = context.get_value_type(result_type)
        alignment = INT32(1)
        zeros = llvm_type(None)
        operands = [builder.bitcast(pointer, llvm_type.as_pointer()), alignment, mask, zeros]
        function_name = f"llvm.masked.load.v{VECTOR_WIDTH}{llvm_type.element.intrinsic_name}.p0"
        function_type = ir.FunctionType(llvm_type, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, function_name), operands)

    return result_type(array, row, column), generate_code


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any) -> Any:
    """Start loading the first cache line of ``array[row]``. An out-of-bounds `row` is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        row_index = context.cast(builder, args[1], row, types.intp)
        byte_offset = builder.mul(row_index, builder.extract_value(source.strides, 0))
        address = builder.gep(builder.bitcast(source.data, cgutils.voidptr_t), [byte_offset])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, INT32(0), INT32(3), INT32(1)])  # for reading, maximum locality, data cache
        return context.get_dummy_value()

    return types.none(array, row), generate_code


@intrinsic
def take(typing_context: Any, array: Any, indices: Any) -> Any:
    """Gather the vector ``array.ravel()[indices]``, for a C-contiguous `array` and an integer vector `indices`."""
    result_type = Vector(array.dtype, indices.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        result = context.get_value_type(result_type)(None)
        for lane in range(result_type.lane_count):
            index = context.cast(builder, builder.extract_element(args[1], INT32(lane)), indices.dtype, types.intp)
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, index, source.nitems)
            result = builder.insert_element(result, builder.load(builder.gep(source.data, [index])), INT32(lane))
        return result

    return result_type(array, indices), generate_code
