"""Recording a graph of ops as a native program.

Running the graph once, on buffers rather than values, records the whole forward pass. Every layer
reuses the same few buffers, and the residual is updated in place. Once the last layer has stored
its KV, only the rows that need logits go on.
"""

from collections.abc import Callable
from functools import cache, partial

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu import _native
from splitserve.backends.cpu._native import Matrix, OperandBuffer, Program, RowBuffer
from splitserve.backends.cpu.exchange import ExchangeRecorder, GroupRows
from splitserve.backends.cpu.weights import MappedWeights, native_graph
from splitserve.backends.fusion import AcrossHeads, FusedActivation, FusedAttention, FusedLinearAdd
from splitserve.backends.graph import compile_graph
from splitserve.models import ops

# Rows are float32. Operands are in the dtype and the layout in which a matmul reads them.
_AnyBuffer = RowBuffer | OperandBuffer
_NO_NORM = _native.Norm([], [], 0.0, False)


class Recorder:
    def __init__(
        self, program: Program, setup: BackendSetup, weights: MappedWeights, groups: GroupRows
    ) -> None:
        self._exchange = ExchangeRecorder(program, setup, groups)
        self._program, self._setup, self._weights = program, setup, weights
        self._shard = setup.shard
        # The role keeps apart buffers of one shape that are in use at the same time.
        self._rows = cache(lambda role, *shape: program.rows(*shape))
        self._operands = cache(lambda role, *shape: program.operands(*shape))
        self._rotations: dict[tuple[float, ...], RowBuffer] = {}
        self.first_residual = program.rows(setup.model.hidden_size, per_logit_row=False)

    def record(self) -> RowBuffer:
        """Returns the buffer that each step leaves its result in."""
        result = compile_graph(native_graph(self._weights.model, self._shard), self._compile)()
        assert isinstance(result, RowBuffer)
        return result

    def _compile(self, op: ops.Op) -> Callable[..., _AnyBuffer]:
        match op:
            case ops.Embedding():
                return partial(self._embedding, op)
            case ops.StageInput():
                return lambda: self.first_residual
            case ops.Norm():
                return partial(self._norm, op)
            case ops.Linear():
                return partial(self._linear, op)
            case FusedAttention():
                return partial(self._attention, op)
            case FusedActivation():
                return partial(self._activation, op)
            case FusedLinearAdd():
                return partial(self._linear_add, op)
            case ops.Experts():
                return partial(self._experts, op)
            case ops.Dispatch():
                return self._dispatch
            case ops.Combine():
                return self._exchange.combine
            case ops.Add():
                return self._add
            case ops.AllReduce():
                return self._all_reduce
            case ops.LogitRows():
                return self._logit_rows
            case ops.GatherLogits():
                return self._gather
        raise NotImplementedError(f"the native back end has no kernel for {type(op).__name__}")

    def _embedding(self, op: ops.Embedding) -> RowBuffer:
        [table] = self._weights.matrices(op.tokens)
        learned = self._weights.matrices(op.positions)[0] if op.positions else None
        first_token, residual = op.tokens.outputs.start, self.first_residual
        if op.projection is None:
            self._program.embed(table, first_token, op.scale, learned, residual)
        else:
            narrow = self._rows("embedded", table.inputs, False)
            self._program.embed(table, first_token, op.scale, None, narrow)
            if learned is not None:
                self._program.embed(None, 0, 1.0, learned, residual)
            [widening] = self._weights.matrices(op.projection)
            self._project(self._as_operand(narrow), widening, residual, add=learned is not None)
        return residual

    def _norm(self, op: ops.Norm, x: RowBuffer) -> _AnyBuffer:
        scale, bias = self._weights.vector(op.weight), self._weights.bias(op.weight)
        norm = _native.Norm(scale, bias, op.eps, op.kind == "layer")
        if not op.in_place:
            self._last_norm = x, norm
            return self._normalise(x, norm)
        self._program.normalise_in_place(x, norm)
        return x

    def _linear(self, op: ops.Linear, x: _AnyBuffer) -> RowBuffer:
        [weights], operand = self._weights.matrices(op.weight), self._as_operand(x)
        output = self._rows(op.weight.name, weights.outputs, x.per_logit_row)
        self._project(operand, weights, output)
        return output

    def _attention(self, op: FusedAttention, x: _AnyBuffer) -> OperandBuffer:
        parts, operand = self._weights.matrices(op.query), self._as_operand(x)
        layer, kv_cache, heads, group_size, scale = op.params
        slot, is_last = self._setup.cache_slot(layer), layer == self._setup.model.num_layers - 1
        projected = self._rows("projected", sum(part.outputs for part in parts), False)
        output = self._operands("attended", len(heads) * kv_cache.head_dim, is_last)
        column = 0
        for part in parts:
            self._project(operand, part, projected, first_column=column)
            column += part.outputs
        query_norm, key_norm = map(self._weights.vector, (op.query_norm, op.key_norm))
        if op.across_heads:
            self._norm_across_heads(projected, query_norm, key_norm, op.across_heads, op.norm_eps)
            query_norm = key_norm = []
        self._program.attend(
            projected,
            self._rotations_for(op.frequencies) if op.frequencies else None,
            output,
            kv=self._setup.kv_of(slot.group),
            layer=slot.layer,
            cache_group=slot.group,
            heads=len(heads),
            head_dim=kv_cache.head_dim,
            group_size=group_size,
            group_offset=op.params.group_offset,
            scale=scale,
            query_norm=query_norm,
            key_norm=key_norm,
            norm_epsilon=op.norm_eps,
            sinks=self._weights.vector(op.sinks),
        )
        return output

    def _norm_across_heads(
        self,
        projected: RowBuffer,
        query_norm: list[float],
        key_norm: list[float],
        across: AcrossHeads,
        eps: float,
    ) -> None:
        first_key, squares = len(query_norm), self._rows("squares", 2, False)
        counted = [(0, first_key), (first_key + across.repeated_keys, first_key + len(key_norm))]
        self._program.sum_squares(projected, counted, squares)
        self._all_reduce(squares)
        halves = (0, query_norm, across.query_width), (first_key, key_norm, across.key_width)
        for index, (first, weight, width) in enumerate(halves):
            norm = _native.Norm(weight, [], eps, False)
            self._program.normalise_columns(projected, first, norm, squares, index, width)

    def _activation(self, op: FusedActivation, x: _AnyBuffer) -> OperandBuffer:
        *separate_gate, up = self._weights.matrices(op.gate or op.up)
        operand, width, gates = self._as_operand(x), up.outputs, None
        if separate_gate:
            gates = self._rows("gates", width, x.per_logit_row)
            self._project(operand, separate_gate[0], gates)
        output = self._operands("activated", width, x.per_logit_row)
        kind = _native.Activation[op.kind]
        self._program.activate(self._reordered(operand, up), up, kind, gates, output)
        return output

    def _linear_add(self, op: FusedLinearAdd, residual: RowBuffer, x: OperandBuffer) -> RowBuffer:
        [weights] = self._weights.matrices(op.weight)
        if x.per_logit_row:
            residual = self._logit_rows(residual)
        # One rank keeps the old residual, so the group's sum is the new one.
        self._project(x, weights, residual, add=self._shard.tp.rank == 0)
        return self._all_reduce(residual)

    def _experts(self, op: ops.Experts, x: _AnyBuffer) -> RowBuffer:
        [router], operand, rule = self._weights.matrices(op.router), self._as_operand(x), op.routing
        logits = self._rows("router logits", rule.count, x.per_logit_row)
        self._project(operand, router, logits)
        routing = _native.Routing(
            count=rule.count,
            top_k=rule.top_k,
            sigmoid=rule.scoring == "sigmoid",
            correction_bias=self._weights.vector(op.correction_bias),
            groups=rule.groups,
            top_groups=rule.top_groups,
            renormalise=rule.renormalise,
            scale=rule.scale,
        )
        experts = [self._expert(op, number) for number in op.held]
        output = self._rows("mixed", x.width, x.per_logit_row)
        mix = partial(
            self._program.mix_experts, operand, logits, routing, op.held.start, experts, output
        )
        if isinstance(kind := op.activation, ops.ClampedSwiGLU):
            mix(_native.Activation.clamped_swiglu, kind.alpha, kind.limit)
        else:
            mix(_native.Activation[kind])
        return output

    def _expert(self, op: ops.Experts, number: int) -> _native.Expert:
        *separate_gate, up = self._weights.matrices(op.gate.expert(number))
        [down] = self._weights.matrices(op.down.expert(number))
        return _native.Expert(separate_gate[0] if separate_gate else None, up, down)

    def _add(self, residual: RowBuffer, x: RowBuffer) -> RowBuffer:
        if x.per_logit_row:
            residual = self._logit_rows(residual)
        self._program.add(x, residual)
        return residual

    def _rotations_for(self, frequencies: tuple[float, ...]) -> RowBuffer:
        """The step's cosines and sines, computed just before the first layer that needs them."""
        if frequencies not in self._rotations:
            self._rotations[frequencies] = self._program.rows(2 * len(frequencies), False)
            self._program.find_rotations(frequencies, self._rotations[frequencies])
        return self._rotations[frequencies]

    def _logit_rows(self, x: RowBuffer) -> RowBuffer:
        if x.per_logit_row:
            return x
        output = self._rows("logit rows", x.width, True)
        self._program.select_logit_rows(x, output)
        return output

    def _all_reduce(self, part: RowBuffer) -> RowBuffer:
        if (group := self._setup.collective) is not None:
            array = part.array()
            self._program.call(part, lambda rows: group.all_reduce(array[:rows]))
        return part

    def _dispatch(self, x: _AnyBuffer) -> _AnyBuffer:
        """Operands are not laid out as rows, so a norm's input is sent, and normalised again."""
        if isinstance(x, RowBuffer):
            return self._normalise(self._exchange.dispatch(x), _NO_NORM, "dispatched")
        rows, norm = self._last_norm
        return self._normalise(self._exchange.dispatch(rows), norm, "dispatched")

    def _gather(self, part: RowBuffer) -> RowBuffer:
        if (group := self._setup.collective) is None:
            return part
        columns = part.array()
        if not self._shard.samples:
            self._program.call(part, lambda rows: group.gather(columns[:rows], None))
            return part
        whole = self._program.rows(self._setup.model.vocab_size, part.per_logit_row)
        array = whole.array()
        self._program.call(part, lambda rows: group.gather(columns[:rows], array[:rows]))
        return whole

    def _normalise(
        self, x: RowBuffer, norm: _native.Norm, role: str = "normalised"
    ) -> OperandBuffer:
        output = self._operands(role, x.width, x.per_logit_row)
        self._program.normalise(x, norm, output)
        return output

    def _as_operand(self, x: _AnyBuffer) -> OperandBuffer:
        """A norm with no weight only converts."""
        if isinstance(x, OperandBuffer):
            return x
        return self._normalise(x, _NO_NORM)

    def _project(
        self,
        x: OperandBuffer,
        weights: Matrix,
        output: RowBuffer,
        *,
        add: bool = False,
        first_column: int = 0,
    ) -> None:
        operand = self._reordered(x, weights)
        self._program.project(operand, weights, add, output, first_column)

    def _reordered(self, x: OperandBuffer, weights: Matrix) -> OperandBuffer:
        if not weights.has_order:
            return x
        reordered = self._operands("reordered", weights.inputs, x.per_logit_row)
        self._program.reorder(x, weights, reordered)
        return reordered
