"""Recording the exchange between data-parallel groups, as calls from the native program."""

from splitserve.backends.base import GroupChunks, token_count
from splitserve.backends.cpu._native import RowBuffer
from splitserve.backends.cpu.recording import Recording


class GroupRows:
    """Each group's rows in the step that is running. The last layers have only the logit rows."""

    def count(self, groups: GroupChunks) -> tuple[int, int]:
        """Call before each step. Returns the tokens and the logit rows of all groups together."""
        self._tokens = list(map(token_count, groups))
        self._logit_rows = [sum([len(chunk.samples) for chunk in group]) for group in groups]
        return sum(self._tokens), sum(self._logit_rows)

    def of(self, buffer: RowBuffer) -> list[int]:
        return self._logit_rows if buffer.per_logit_row else self._tokens


class ExchangeRecorder:
    """The ops that are recorded between `dispatch` and `combine` work on every group's rows."""

    def __init__(self, rec: Recording, groups: GroupRows) -> None:
        self._rec, self._program, self._setup, self._groups = rec, rec.program, rec.setup, groups

    def dispatch(self, x: RowBuffer) -> RowBuffer:
        exchange, groups, dp_rank = self._setup.exchange, self._groups, self._setup.shard.tp.dp_rank
        assert exchange is not None
        output = self._rec.rows(x.width, x.per_logit_row)
        mine, everyone = x.array(), output.array()

        def run(rows: int) -> None:
            counts = groups.of(x)
            exchange.dispatch(mine[: counts[dp_rank]], everyone[:rows], counts)

        self._program.on_all_groups = True
        self._program.call(output, run)
        return output

    def combine(self, x: RowBuffer) -> RowBuffer:
        exchange, groups, dp_rank = self._setup.exchange, self._groups, self._setup.shard.tp.dp_rank
        assert exchange is not None
        output = self._rec.rows(x.width, x.per_logit_row)
        everyone, mine = x.array(), output.array()

        def run(rows: int) -> None:
            counts = groups.of(x)
            exchange.combine(everyone[:rows], mine[: counts[dp_rank]], counts)

        self._program.call(x, run)
        self._program.on_all_groups = False
        return output
