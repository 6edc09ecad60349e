"""Sizes for a graph that `fuse` may not have cleaned up."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.graph.builder import producer, required
from tensorsmith.passes.fuse.shape_arithmetic import LONGEST
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Dims, Size
from tensorsmith.signature import Array


class RawSizes(Sizes):
    """Also reads `Constant` nodes, casts, and the names that PyTorch gives to products, such as `2*batch`."""

    def of(self, value: ir.Value) -> Dims | None:
        dims = super().of(value)
        return dims and tuple(map(self._factored, dims))

    def contents(self, value: ir.Value | None) -> Array | None:
        if value is None or self.of(value) is None or value.dtype != ir.DataType.INT64:
            return super().contents(value)
        cast = producer(value, "Cast", "CastLike")
        source = value if cast is None else required(cast, 0)
        tensor = None if source.is_graph_input() else ir.convenience.get_const_tensor(source)
        if tensor is not None and len(tensor.shape) < 2 and tensor.size <= LONGEST:
            return tensor.numpy().astype(np.int64).astype(object)
        return self.contents(source) if cast and source.dtype == value.dtype else super().contents(value)

    def _factored(self, size: Size) -> Size:
        if isinstance(size, int) or "*" not in size:
            return size
        factors = size.split("*")
        if not all(each.isdecimal() or each.isidentifier() for each in factors):
            return size
        return self.symbols.product(int(each) if each.isdecimal() else each for each in factors)
