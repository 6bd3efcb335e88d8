"""A mixture of gated MLPs. A rank holds some whole experts, or some columns of every expert."""

import msgspec

from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.ops import (
    ActivationKind,
    AllReduce,
    ClampedSwiGLU,
    Combine,
    Dispatch,
    Experts,
    Norm,
    Op,
)
from splitserve.models.routing import Routing

_SHARED = "shared_"  # before the names of the shared expert's weights


class ExpertsSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag="experts"):
    routing: Routing
    size: int  # of each expert
    activation: ActivationKind | ClampedSwiGLU
    bias: bool = False
    router_bias: bool = False
    shared: MLPSpec | None = None  # every token goes through it too; TP splits it as any MLP
    shared_gate: bool = False  # the sigmoid of one more logit weighs the shared expert
    scales: bool = False  # each expert's weight is multiplied by a stored number
    # The router and the routed experts each read the residual through a norm of their own, and the
    # routed and the shared result each pass one more before they are added.
    own_norms: NormSpec | None = None

    def held(self, tp: TPShard) -> range:
        """The experts that the rank has all or part of."""
        return tp.split_experts(self.routing.count)

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        shared = self._shared.weights(tp, _SHARED) if self._shared else {}
        return self._routed_weights(tp) | shared | self._norm_weights(tp)

    def flops(self, tp: TPShard) -> Flops:
        """On average, if tokens spread evenly over the experts."""
        w, routing = self._routed_weights(tp), self.routing
        held = sum(weight.size for weight in w.values() if weight.experts)
        shared = self._shared.flops(tp).token if self._shared else 0
        return Flops(token=2 * (w["router"].size + held * routing.top_k // routing.count) + shared)

    def activation_width(self, tp: TPShard) -> int:
        """The most intermediate values that a token has at once."""
        columns = len(tp.within_expert.split_columns(self.size))
        chosen = min(self.routing.top_k, len(self.held(tp)))
        shared = self._shared.activation_width(tp) if self._shared else 0
        return self.routing.count + chosen * (3 * columns + tp.hidden_size) + shared

    def forward(self, x: Op, tp: TPShard) -> list[Op]:
        shared = self._shared.forward(x, tp, _SHARED) if self._shared else []
        if self.own_norms:
            assert isinstance(x, Norm)
            x = x.x  # the residual
        routed = Combine(self._routed(Dispatch(x), tp)) if tp.dp > 1 else self._routed(x, tp)
        terms = [AllReduce(routed), *shared]
        if norm := self.own_norms:
            _, _, *ends = self._norm_weights(tp).values()
            return [norm.forward(t, end, in_place=True) for t, end in zip(terms, ends, strict=True)]
        return terms

    @property
    def _shared(self) -> "MLPSpec | _GatedMLP | None":
        return _GatedMLP(self.shared) if self.shared and self.shared_gate else self.shared

    def _routed(self, x: Op, tp: TPShard) -> Experts:
        w = self._routed_weights(tp)
        gate, up, down = w["expert_gate"], w["expert_up"], w["expert_down"]
        correction, router_x = w.get("correction_bias"), None
        if norm := self.own_norms:
            for_router, for_experts, *_ = self._norm_weights(tp).values()
            router_x, x = norm.forward(x, for_router), norm.forward(x, for_experts)
        settings = self.routing, self.activation, router_x, w.get("expert_scales")
        return Experts(x, w["router"], correction, gate, up, down, *settings)

    def _norm_weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        if not (norm := self.own_norms):
            return {}
        names = "routed_norm", "routed_out_norm", "shared_out_norm"
        for_router = norm.weight("router_norm", tp)._replace(multiplier=tp.hidden_size**-0.5)
        return by_name(for_router, *(norm.weight(name, tp) for name in names))

    def _routed_weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        count, within = self.routing.count, tp.within_expert
        mine = within.split_columns(self.size)
        matrices = (
            within.column_parallel("expert_gate", mine, self.bias),
            within.column_parallel("expert_up", mine, self.bias),
            within.row_parallel("expert_down", mine, self.bias),
        )
        return by_name(
            tp.router("router", count, self.router_bias),
            tp.vector("correction_bias", range(count)) if self.routing.correction_bias else None,
            tp.vector("expert_scales", range(count)) if self.scales else None,
            *(matrix._replace(experts=self.held(tp)) for matrix in matrices),
        )


class _GatedMLP(msgspec.Struct, frozen=True):
    """An MLP times the sigmoid of a logit. That is a mixture of one expert, so it needs no op."""

    mlp: MLPSpec

    def weights(self, tp: TPShard, prefix: str) -> dict[str, WeightSpec]:
        matrices = (w._replace(experts=range(1)) for w in self.mlp.weights(tp, prefix).values())
        return by_name(tp.router(f"{prefix}router", 1, bias=False), *matrices)

    def flops(self, tp: TPShard) -> Flops:
        return self.mlp.flops(tp)

    def activation_width(self, tp: TPShard) -> int:
        return self.mlp.activation_width(tp) + tp.hidden_size

    def forward(self, x: Op, tp: TPShard, prefix: str) -> list[Op]:
        router, gate, up, down = self.weights(tp, prefix).values()
        routing = Routing(count=1, top_k=1, scoring="sigmoid", renormalise=False)
        return [AllReduce(Experts(x, router, None, gate, up, down, routing, self.mlp.activation))]
