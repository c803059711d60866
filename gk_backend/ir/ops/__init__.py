"""The ops of a LiteGraph: one frozen record each, with its type rule and its reference. `primitives` has the rest."""

from gk_backend.ir.ops.calls import Call, Extern, Operand, Plan, TupleGetItem
from gk_backend.ir.ops.elementwise import Bitcast, Cast, Select
from gk_backend.ir.ops.indexing import Chunks, Indexing, Policy, Scatter, Take
from gk_backend.ir.ops.leaves import Constant, Iota, Leaf, Parameter, Scalar, Tensor, Tuple
from gk_backend.ir.ops.memory import AsStrided, Joined, Store
from gk_backend.ir.ops.products import BatchContract, Contract, Cut
from gk_backend.ir.ops.reductions import Reduce, Reduction, Scan, Segment, Spread, Strips
from gk_backend.ir.ops.slabs import CHANNELS_LAST, SlabConvolution, SlabFilterGradient, SlabPlanes, SlabProduct
from gk_backend.ir.ops.views import BroadcastTo, Concat, Reshape, Slice, Transpose, View
from gk_backend.ir.ops.windows import EagerCall, Window
from gk_backend.ir.spec import Elementwise

#: Any element of these can be computed by itself, wherever it is read.
INLINED = (Elementwise, View, Concat, Take)
#: These combine many values into one.
COMBINING = (Reduction, Scan, Scatter)

__all__ = [
    "CHANNELS_LAST", "COMBINING", "INLINED", "AsStrided", "BatchContract", "Bitcast", "BroadcastTo", "Call", "Cast",
    "Chunks", "Concat", "Constant", "Contract", "Cut", "EagerCall", "Elementwise", "Extern", "Indexing", "Iota",
    "Joined", "Leaf", "Operand", "Parameter", "Plan", "Policy", "Reduce", "Reduction", "Reshape", "Scalar", "Scan",
    "Scatter", "Segment", "Select", "SlabConvolution", "SlabFilterGradient", "SlabPlanes", "SlabProduct", "Slice",
    "Spread", "Store", "Strips", "Take", "Tensor", "Transpose", "Tuple", "TupleGetItem", "View", "Window",
]  # fmt: skip
