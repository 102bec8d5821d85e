"""Converting a module to an ONNX graph, with one trace.

By default `torch.onnx.export` traces the whole program a second time to decompose it, and then
optimizes the graph in Python. Here only the few operators that ONNX lacks are decomposed, and ONNX
Runtime folds the constants.
"""

import gc
import logging
import math
import operator
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.fx import config as fx_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils import _pytree as pytree

from detfs.export.onnx_runner import create_session, onnxruntime

OPSET = 18
# Higher-order operators that only set a mode, and the index of the subgraph in their arguments.
_SUBGRAPH_ARGUMENT_INDICES = {"wrap_with_autocast": 4, "wrap_with_set_grad_enabled": 1}
_METADATA_ASSERTION = torch.ops.aten._assert_tensor_metadata.default

type Decompositions = Mapping[Any, Callable[..., Any]]


def _compute_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate != "none":
        return F.gelu(x, approximate=approximate)
    return x * ((x / math.sqrt(2)).erf() + 1) * 0.5


def _floor_divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Divide indices, which float32 represents exactly, by a positive integer."""
    return ((dividend + 0.5) / divisor).floor().to(dividend.dtype)


def _split_tensor(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


# The exporter's forms of these are slow, use sequences of tensors, or fail in OpenCV 5.
_REWRITES: Decompositions = {
    torch.ops.aten.mT.default: lambda x: x.transpose(-2, -1),
    torch.ops.aten.split_with_sizes.default: _split_tensor,
    torch.ops.aten.gelu.default: _compute_gelu,
    torch.ops.aten.floor_divide.default: _floor_divide,
}


def export_graph(
    module: nn.Module,
    inputs: dict[str, Tensor],
    dynamic_dimensions: dict[int, Any],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """`dynamic_dimensions` are the dimensions of the first input that may have any length."""
    with suppress_warnings(), _reduce_tracing_overhead(), torch.no_grad():
        shapes = [dynamic_dimensions or None, *[None] * (len(inputs) - 1)]
        program = torch.export.export(module.eval(), tuple(inputs.values()), dynamic_shapes=shapes)
        program.run_decompositions = partial(_decompose_program, program)  # type: ignore[method-assign]
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        for node in exported.model.graph:
            node.name = f"{_get_module_path(node.metadata_props)}/{node.name}"
            node.metadata_props.clear()  # It has tracebacks with local paths.
        model = exported.model_proto
    for element in (model.graph, *model.graph.input, *model.graph.output):
        element.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    _remove_uint8_casts(model)
    return model


def _get_module_path(metadata: Mapping[str, str]) -> str:
    """The scopes are a Python list of the enclosing modules' paths, and then the node's name."""
    scopes = metadata.get("pkg.torch.onnx.name_scopes", "").split(", ")
    return scopes[-2].strip("['") if len(scopes) > 1 else ""


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """The exporter and the quantizer warn about their internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _reduce_tracing_overhead() -> Iterator[None]:
    """Record no stack traces, and do not collect garbage: most new objects are long-lived."""
    was_gc_enabled, previous_flag = gc.isenabled(), fx_config.do_not_emit_stack_traces
    gc.disable()
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = previous_flag
        if was_gc_enabled:
            gc.enable()


def _decompose_program(
    program: torch.export.ExportedProgram, decompositions: Decompositions
) -> torch.export.ExportedProgram:
    """`run_decompositions` in place, for a program that reads no alias of a mutated tensor."""
    module, graph = program.graph_module, program.graph
    _inline_subgraphs(module)
    for node in graph.nodes:
        node.target = _find_core_operator(node.target)
        if node.target is _METADATA_ASSERTION:
            graph.erase_node(node)
    for node in list(graph.nodes):
        if _is_identity_conversion(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target in _REWRITES or _is_unsupported(node):
            _inline_graph(node, _trace_node(node, decompositions), node.all_input_nodes)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_numel.default):
        _expand_element_count(node)
    outputs: Any = graph.output_node().args[0]
    for spec, output in zip(program.graph_signature.output_specs, outputs, strict=True):
        spec.arg.name = output.name
    module.recompile()
    return program


@cache
def _get_registry() -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(OPSET)


def _is_unsupported(node: fx.Node) -> bool:
    """Whether `node` computes a tensor with an operator that the exporter cannot translate."""
    return (
        isinstance(node.target, OpOverload)
        and isinstance(node.meta.get("val"), Tensor | list | tuple)
        and not _get_registry().is_registered(node.target)
    )


def _is_identity_conversion(node: fx.Node) -> bool:
    is_conversion = getattr(node.target, "overloadpacket", None) is torch.ops.aten.to
    return is_conversion and node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype


def _inline_subgraphs(module: Any) -> None:
    for node in list(module.graph.nodes):
        if (index := _SUBGRAPH_ARGUMENT_INDICES.get(str(node.target))) is not None:
            attribute, *arguments = node.args[index:]
            _inline_subgraphs(subgraph := module.get_submodule(attribute.target))
            _inline_graph(node, subgraph, arguments)
            module.graph.erase_node(attribute)
            module.delete_submodule(attribute.target)


def _find_core_operator(target: Any) -> Any:
    """Map an in-place operator, such as `aten.mul_.Tensor`, to `aten.mul.Tensor`."""
    if target is torch.ops.aten.item.default:  # The exporter knows only its core operator.
        return torch.ops.aten._local_scalar_dense.default
    if not isinstance(target, OpOverload) or not target._schema.is_mutable:
        return target
    namespace, name, overload = str(target).split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name.removesuffix("_")), overload)


def _expand_element_count(node: fx.Node) -> None:
    """Replace a `sym_numel`, which the exporter lacks, by the product of the sizes."""
    graph, (tensor,) = node.graph, node.all_input_nodes
    with graph.inserting_before(node):
        count: Any = 1
        for dimension, length in enumerate(tensor.meta["val"].shape):
            size = graph.call_function(torch.ops.aten.sym_size.int, (tensor, dimension))
            size.meta["val"] = length
            count = graph.call_function(operator.mul, (size, count))
            count.meta["val"] = math.prod(tensor.meta["val"].shape[: dimension + 1])
    node.replace_all_uses_with(count)
    graph.erase_node(node)


def _trace_node(node: fx.Node, decompositions: Decompositions) -> fx.GraphModule:
    """Trace the operator of `node`, as a function of its `all_input_nodes`."""

    def call_operator(*values: Any) -> Any:
        environment = dict(zip(node.all_input_nodes, values, strict=True))
        arguments, keywords = fx.map_arg((node.args, node.kwargs), environment.__getitem__)
        return _REWRITES.get(node.target, node.target)(*arguments, **keywords)  # type: ignore[operator]

    values = [input_node.meta["val"] for input_node in node.all_input_nodes]
    with pytree.tree_leaves(node.meta["val"])[0].fake_mode:
        return make_fx(call_operator, decompositions)(*values)


def _inline_graph(node: fx.Node, replacement: fx.GraphModule, arguments: Sequence[Any]) -> None:
    """Replace `node` by a copy of `replacement` that is called with `arguments`."""
    graph = node.graph
    environment = dict(zip(replacement.graph.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(replacement.graph, environment)
    for source, copy in environment.items():
        if source.op != "placeholder":
            copy.meta.setdefault("nn_module_stack", node.meta.get("nn_module_stack"))
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for user in list(node.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(result[user.args[1]])
            graph.erase_node(user)
    graph.erase_node(node)


def _remove_uint8_casts(model: onnx.ModelProto) -> None:
    """Keep pixels in float32, as TensorRT requires. They are rounded before every such cast."""
    for node in model.graph.node:
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i == onnx.TensorProto.UINT8:
                attribute.i = onnx.TensorProto.FLOAT


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply ONNX Runtime's basic optimizations, which introduce only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3  # errors
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(path := Path(directory, "model.onnx"))
        serialized = model.SerializeToString()
        for _ in range(2):  # The first pass ends by expanding CastLike, which hides constants.
            create_session(serialized, options, disabled_optimizers=["MatMulAddFusion"])
            serialized = path.read_bytes()
    folded = onnx.load_from_string(serialized)
    remove_annotations(folded)
    return folded


def remove_annotations(model: onnx.ModelProto) -> None:
    """Remove the inner shapes, and the imports of ONNX Runtime's own operator sets."""
    model.graph.ClearField("value_info")
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
