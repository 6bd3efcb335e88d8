"""`--shed-late`: refusing a request that would be late, or would make the streams beside it late.

Under overload every request that is let in is only just in time, so each rule keeps a margin.
"""

from splitserve.config.slo import SLOConfig
from splitserve.core.router.instances import InstanceView
from splitserve.core.router.policies import Route
from splitserve.errors import OverloadedError
from splitserve.protocol.request import Request

# Past this, an idle instance is given a request whatever its last pace was, to learn it again.
_STALE_PACE_S = 10.0
_QUEUE_MARGIN = 1.25
_STREAMS_HELD_TO = 0.75  # of the TPOT
# Shares of the time. With no step left free of prompts, the pace of decoding would go unmeasured.
_LEAST_FOR_PROMPTS, _MOST_FOR_PROMPTS = 0.05, 0.7
_BURST_TPOTS = 20.0  # of prompt work, which a stream of usual length can make up for


class Shedder:
    def __init__(self, objectives: SLOConfig, *, is_paced: bool) -> None:
        """An instance that `is_paced` keeps prompts out of its streams' way by itself."""
        self._objectives = objectives
        self._is_paced = is_paced
        # By each instance's bit: when its streams will have made up for the prompts sent so far.
        self._made_up_at: dict[int, float] = {}

    def admit(self, request: Request, route: Route, now: float) -> None:
        """Raises `OverloadedError`, or counts on the request being sent."""
        self._check_first_token(route)
        if request.max_tokens > 1:
            self._check_later_tokens(route, len(request.prompt))
        if not self._is_paced and route.prefill.info.role != "prefill":
            self._charge_streams(route, now)

    def _check_first_token(self, route: Route) -> None:
        member, limit_s = route.prefill, self._objectives.ttft_s
        if member.stats.idle_s > _STALE_PACE_S and not member.all_queued_tokens:
            return
        tokens = _QUEUE_MARGIN * member.all_queued_tokens + route.uncached_tokens
        if (ttft_s := tokens * member.stats.prefill_token_s) > limit_s:
            raise OverloadedError(
                f"the first token would take about {ttft_s:.2f} s, past --ttft-slo {limit_s:g}; "
                "try again later",
                retry_after_s=ttft_s - limit_s,
            )

    def _check_later_tokens(self, route: Route, length: int) -> None:
        member = route.decode
        if member.all_streams and not member.has_room(length):
            raise self._past_tpot("decoding would wait for room")
        if (step_s := _step_s(member, route.prefill)) > self._objectives.tpot_s:
            raise self._past_tpot(f"decoding would take about {step_s:.3f} s a token")

    def _charge_streams(self, route: Route, now: float) -> None:
        """A leaky bucket: prompts get the share of the time that streams can spare."""
        member, tpot_s = route.prefill, self._objectives.tpot_s
        if not (member.all_streams and tpot_s):
            self._made_up_at.pop(member.bit, None)
            return
        spare = 1 - _step_s(member, member) / (_STREAMS_HELD_TO * tpot_s)
        spare = min(max(spare, _LEAST_FOR_PROMPTS), _MOST_FOR_PROMPTS)
        token_s = member.stats.prefill_token_s
        # The queue also has other routers' prompts, and those sent before the pace was known.
        owed_s = max(
            self._made_up_at.get(member.bit, now) - now, member.all_queued_tokens * token_s
        )
        prompt_s = route.uncached_tokens * token_s
        if owed_s and owed_s + prompt_s > _BURST_TPOTS * tpot_s:
            raise self._past_tpot("one more prompt would hold up the streams")
        self._made_up_at[member.bit] = now + owed_s + prompt_s / spare

    def _past_tpot(self, cause: str) -> OverloadedError:
        limit_s = self._objectives.tpot_s
        return OverloadedError(f"{cause}, past --tpot-slo {limit_s:g}; try again later")


def _step_s(member: InstanceView, prefill: InstanceView) -> float:
    """With one more stream, and no prompt."""
    stats, streams = member.stats, member.all_streams
    if stats.idle_s > _STALE_PACE_S and not streams:
        return 0.0
    # One more stream costs about one prompt token, and never more than an equal share of the step.
    each_s = stats.prefill_token_s or prefill.stats.prefill_token_s
    if stats.decode_batch:
        each_s = min(each_s, stats.decode_step_s / max(stats.decode_batch, 1.0))
    return stats.decode_step_s + (streams + 1 - stats.decode_batch) * each_s
