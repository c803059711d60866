"""A torch.compile backend: `torch.compile(model, backend="graphkernel")`."""

from gk_backend.base.errors import CompileError, GraphError, GraphKernelWarning, VerificationError
from gk_backend.builder.graph_builder import GraphBuilder
from gk_backend.builder.running import compile_graph, infer_shapes
from gk_backend.inspector.explaining import explain
from gk_backend.inspector.profiling import profile
from gk_backend.inspector.recording import record
from gk_backend.ir.graph import LiteGraph
from gk_backend.runtime.plans import constant_index
from gk_backend.whole import compile

__all__ = [
    "CompileError",
    "GraphBuilder",
    "GraphError",
    "GraphKernelWarning",
    "LiteGraph",
    "VerificationError",
    "compile",
    "compile_graph",
    "constant_index",
    "explain",
    "infer_shapes",
    "profile",
    "record",
]
