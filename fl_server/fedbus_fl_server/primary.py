"""The primary's last step in a round: from all aggregates to the proposal."""

from collections.abc import Callable
from dataclasses import dataclass

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.record import Record
from fedbus_fl_server import outcome
from fedbus_fl_server.arithmetic import Sum
from fedbus_fl_server.history_file import HistoryFile
from fedbus_fl_server.outcome import Closing, Judge
from fedbus_fl_server.tally import Tally


@dataclass(frozen=True, slots=True)
class Primary:
    clock: Callable[[], float]  # Unix time, for the history
    judge: Judge | None

    def propose(
        self,
        closing: Closing,
        tallies: list[Tally],
        sums: tuple[Sum, Sum],
        brief: Brief,
        weights: Buffer,
        history: HistoryFile,
    ) -> tuple[Record, dict[str, Buffer]]:
        """The next record and its new blobs. `sums` are the others' and this server's own."""
        tally = Tally()
        for part in tallies:
            tally.add(part)
        if closing.opening.duty == "score":
            return outcome.release_final_model(closing, tally), {}
        others, own = sums
        total = own.buffer()
        if others.buffer() is not None:
            if total is not None:
                others.merge(total)
            total = others.buffer()
        new = outcome.new_weights(closing, tally, total, brief, weights)
        blob = None if new is None else Blob.of(new)
        metrics = self.judge(brief, weights if new is None else new) if self.judge else {}
        summary = outcome.summarise(closing, tally, blob, metrics, self.clock())
        line = summary.encode().decode() + "\n"
        record = outcome.next_record(closing, tally, blob, line, history.extended(line))
        return record, {blob.digest: new} if blob and new is not None else {}
