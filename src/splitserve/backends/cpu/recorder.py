"""Recording a graph of ops as a native program.

Running the graph once, on buffers rather than values, records the whole forward pass. A buffer is
used again once its value's last reader has run, and the residual is updated in place. After the
last write to the cache, only the rows that need logits go on.
"""

from collections.abc import Callable
from functools import partial

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu import _native
from splitserve.backends.cpu._native import OperandBuffer, Program, RowBuffer
from splitserve.backends.cpu.attention import record_attention
from splitserve.backends.cpu.exchange import ExchangeRecorder, GroupRows
from splitserve.backends.cpu.graph import (
    FusedActivationMultiply,
    FusedLatentAttention,
    native_graph,
    needed_for_all_rows,
    writes_cache,
)
from splitserve.backends.cpu.mixers import record_delta_rule, record_latent_attention
from splitserve.backends.cpu.recording import AnyBuffer, Recording
from splitserve.backends.cpu.weights import MappedWeights
from splitserve.backends.fusion import FusedActivation, FusedAttention, FusedLinearAdd
from splitserve.backends.graph import run_order
from splitserve.models import ops


class Recorder:
    def __init__(
        self, program: Program, setup: BackendSetup, weights: MappedWeights, groups: GroupRows
    ) -> None:
        self._program, self._setup, self._weights = program, setup, weights
        self._rec = Recording(program, setup, weights)
        self._exchange = ExchangeRecorder(self._rec, groups)
        # It is filled before a step, so no op may have it first.
        self.stage_input = program.rows(setup.model.hidden_size, per_logit_row=False)

    def record(self) -> RowBuffer:
        """Returns the buffer that each step leaves its result in."""
        output = native_graph(self._weights.model, self._setup.shard)
        order, all_rows = run_order(output), needed_for_all_rows(output)
        last_reader = {source: op for op in order for source in op.inputs.values()}
        values: dict[ops.Op, AnyBuffer] = {}
        for op in order:
            inputs, per_logit_row = [values[x] for x in op.inputs.values()], op not in all_rows
            if per_logit_row and not writes_cache(op):
                inputs = list(map(self._rec.logit_rows, inputs))
            values = {source: x for source, x in values.items() if last_reader[source] is not op}
            if isinstance(op, ops.Add) and op.residual in values:
                inputs.reverse()  # a shared expert's norm has yet to read it, so `x` takes the sum
            values[op] = self._recorder_of(op, per_logit_row)(*inputs)
            self._rec.free_all_but(values.values())
        result = values[output]
        assert isinstance(result, RowBuffer)
        return result

    def _recorder_of(self, op: ops.Op, per_logit_row: bool) -> Callable[..., AnyBuffer]:
        """With `per_logit_row`, the op's result need have only the rows that get logits."""
        match op:
            case ops.Embedding():
                return partial(self._embedding, op)
            case ops.StageInput():
                return lambda: self.stage_input
            case ops.Norm():
                return partial(self._norm, op)
            case ops.Linear():
                return partial(self._rec.project_all, parts=self._weights.matrices(op.weight))
            case FusedAttention():
                return partial(record_attention, self._rec, op, per_logit_row)
            case FusedLatentAttention():
                return partial(record_latent_attention, self._rec, op, per_logit_row)
            case ops.GatedDeltaRule():
                return partial(record_delta_rule, self._rec, op)
            case FusedActivation():
                return partial(self._activation, op)
            case FusedActivationMultiply():
                return partial(self._activation_multiply, op)
            case FusedLinearAdd():
                return partial(self._linear_add, op)
            case ops.Experts():
                return partial(self._experts, op)
            case ops.Dispatch():
                return self._exchange.dispatch
            case ops.Combine():
                return self._exchange.combine
            case ops.Add():
                return self._add
            case ops.ScaleResidual():
                return partial(self._scale, op)
            case ops.SoftCap():
                return partial(self._soft_cap, op)
            case ops.AllReduce():
                return self._rec.all_reduce
            case ops.LogitRows():
                return self._rec.logit_rows
            case ops.GatherLogits():
                return self._gather
        raise NotImplementedError(f"the native back end has no kernel for {type(op).__name__}")

    def _embedding(self, op: ops.Embedding) -> RowBuffer:
        [table] = self._weights.matrices(op.tokens)
        learned = self._weights.matrices(op.positions)[0] if op.positions else None
        first_token = op.tokens.outputs.start
        embedded = self._rec.rows(len(op.tokens.inputs), False)
        if op.projection is None:
            self._program.embed(table, first_token, op.scale, learned, embedded)
            return embedded
        [widening] = self._weights.matrices(op.projection)
        output = self._rec.rows(widening.outputs, False)
        self._program.embed(table, first_token, op.scale, None, embedded)
        if learned is not None:
            self._program.embed(None, 0, 1.0, learned, output)
        self._rec.project(embedded, widening, output, add=learned is not None)
        return output

    def _norm(self, op: ops.Norm, x: RowBuffer) -> AnyBuffer:
        scale, bias = self._weights.vector(op.weight), self._weights.bias(op.weight)
        norm = _native.Norm(scale, bias, op.eps, op.kind == "layer")
        if not op.in_place:
            return self._rec.normalise(x, norm)
        self._program.normalise_in_place(x, norm)
        return x

    def _activation(self, op: FusedActivation, x: AnyBuffer) -> OperandBuffer:
        *separate_gate, up = self._weights.matrices(op.gate or op.up)
        operand, kind = self._rec.as_operand(x), _native.Activation[op.kind]
        gates = self._rec.project_all(operand, separate_gate) if separate_gate else None
        output = self._rec.operands(up.outputs, x.per_logit_row)
        self._program.activate(self._rec.operand_for(operand, up), up, kind, gates, output)
        return output

    def _activation_multiply(
        self, op: FusedActivationMultiply, x: AnyBuffer, y: RowBuffer
    ) -> OperandBuffer:
        [weights], kind = self._weights.matrices(op.weight), _native.Activation[op.kind]
        operand, output = (
            self._rec.operand_for(x, weights),
            self._rec.operands(y.width, y.per_logit_row),
        )
        self._program.activate_and_multiply(operand, weights, kind, y, output)
        return output

    def _linear_add(self, op: FusedLinearAdd, residual: RowBuffer, x: AnyBuffer) -> RowBuffer:
        [weights] = self._weights.matrices(op.weight)
        # One rank keeps the old residual, so the group's sum is the new one.
        self._rec.project(x, weights, residual, add=self._setup.shard.tp.rank == 0)
        return self._rec.all_reduce(residual)

    def _experts(
        self, op: ops.Experts, x: AnyBuffer, router_x: AnyBuffer | None = None
    ) -> RowBuffer:
        operand, rule = self._rec.as_operand(x), op.routing
        logits = self._rec.project_all(router_x or operand, self._weights.matrices(op.router))
        routing = _native.Routing(
            count=rule.count,
            top_k=rule.top_k,
            sigmoid=rule.scoring == "sigmoid",
            correction_bias=self._weights.vector(op.correction_bias),
            groups=rule.groups,
            top_groups=rule.top_groups,
            renormalise=rule.renormalise,
            scale=rule.scale,
            scales=self._weights.vector(op.scales),
            is_shared=op.is_shared,
        )
        experts = [self._expert(op, number) for number in op.held]
        output = self._rec.rows(x.width, x.per_logit_row)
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
        self._program.add(x, residual)
        return residual

    def _scale(self, op: ops.ScaleResidual, x: RowBuffer) -> RowBuffer:
        [factor] = self._weights.vector(op.weight)
        self._program.scale(x, factor)
        return x

    def _soft_cap(self, op: ops.SoftCap, x: RowBuffer) -> RowBuffer:
        self._program.soft_cap(x, op.cap)
        return x

    def _gather(self, part: RowBuffer) -> RowBuffer:
        if (group := self._setup.collective) is None:
            return part
        columns = part.array()
        if not self._setup.shard.samples:
            self._program.call(part, lambda rows: group.gather(columns[:rows], None))
            return part
        whole = self._rec.rows(self._setup.model.vocab_size, part.per_logit_row)
        array = whole.array()
        self._program.call(part, lambda rows: group.gather(columns[:rows], array[:rows]))
        return whole
