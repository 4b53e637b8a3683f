"""What one trial did, as the checks read it."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

# Every record has `kind`, `pid`, `rank`, `where`, and `step`: how many steps its process had
# finished. Its other fields are in the watcher's call of `journal.record` for that kind.
Record = SimpleNamespace


@dataclass
class Trial:
    processes: int
    devices: int  # On each node.
    # finished, stopped (by the checker), hung, too slow, crashed, refused, or starts own processes.
    outcome: str = "running"
    failure: str = ""  # The traceback, or the end of the output, of the first process that failed.
    records: list[Record] = field(default_factory=list)
    by_kind: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))

    def add(self, record: Record) -> None:
        if record.kind == "group":
            self.processes = record.size
            for earlier in self.records:
                if earlier.pid == record.pid:
                    earlier.rank = record.rank
        self.records.append(record)
        self.by_kind[record.kind].append(record)

    def all(self, kind: str, rank: int | None = None) -> list[Record]:
        return [record for record in self.by_kind[kind] if rank in (None, record.rank)]

    def where(self, *kinds: str) -> str | None:
        """The user's line in the first record of the first of these kinds that has one."""
        lines = (record.where for kind in kinds for record in self.by_kind[kind] if record.where)
        return next(lines, None)

    @property
    def ranks(self) -> range:
        return range(self.processes)

    @property
    def length(self) -> int:
        """The steps that every rank has finished."""
        return min(len(self.all("step", rank)) for rank in self.ranks)

    @functools.cached_property
    def trained(self) -> set[tuple[int, int]]:
        return {(record.pid, record.number) for record in self.by_kind["gradient"]}

    def training_calls(self, rank: int | None = None) -> list[Record]:
        """The calls of a model that a gradient flowed back through."""
        return [call for call in self.all("call", rank) if (call.pid, call.number) in self.trained]

    def other_calls(self, rank: int | None = None) -> list[Record]:
        calls = self.all("call", rank)
        return [call for call in calls if (call.pid, call.number) not in self.trained]

    def calls_by_step(self, rank: int) -> dict[int, list[Record]]:
        """For each step, from 1, the calls that fed its samples to the model.

        Calls of other models, or of later parts of the same one, get activations and not samples.
        """
        calls: dict[int, list[Record]] = defaultdict(list)
        for call in self.training_calls(rank):
            earlier = calls[call.step + 1]
            if not earlier or call.model == earlier[0].model:
                earlier.append(call)
        return calls

    def last_error(self) -> str:
        lines = self.failure.strip().splitlines()
        return lines[-1].rstrip(".") if lines else self.outcome
