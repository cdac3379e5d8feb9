"""Many rows of one live stream at once. Up to rounding, the results are those of one row at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from tfmcache.models import passes, scaling
from tfmcache.models.memory import ChunkMemory, Entry
from tfmcache.models.schedule import REFRESH_PERIOD, blocks
from tfmcache.models.state import State, empty_state, grow_state
from tfmcache.serving.bank import Bank, Cache, Chore, Example, Query
from tfmcache.serving.host import own_settings
from tfmcache.serving.setup import pad_columns
from tfmcache.serving.stream import Banks

FEWEST_ROWS = 32  # for which a pass in eager torch beats the traced step


def predict(bank: Bank, queries: Sequence[Query]) -> list[list[float]]:
    """The queries share their cache and their gap."""
    setup, stream, answers = bank.setup, queries[0].cache, []
    gap = stream.lateness.delay if queries[0].gap is None else queries[0].gap
    for start in range(0, len(queries), REFRESH_PERIOD):
        block, recalled, records = queries[start : start + REFRESH_PERIOD], None, None
        x = pad_columns([query.x for query in block], bank.shape.columns)
        with own_settings(setup.device):
            if setup.model.recalls:
                read = stream.memory.read(x, [query.tokens for query in block])
                recalled = setup.tensor(stream.memory.recall(read, bank.shape.classes))
            gaps = setup.tensor(np.full((1, 1), gap, np.float32))
            outputs, memory = passes.query(
                setup.model, bank.read(stream.slot), setup.tensor(x), gaps, recalled
            )
            if bank.late:
                labels = torch.eye(stream.classes + 1, bank.shape.classes, device=setup.device).to(outputs)
                each = [label.expand(1, len(x), -1) for label in labels]
                entries = [
                    torch.cat([memory.entries[name](label) for name in bank.late], -1) for label in each
                ]
                records = torch.stack(entries, 2)[0].cpu().numpy()
            answers += setup.answers(outputs, stream.classes).tolist()
        for index, query in enumerate(block):
            bank.note(query, None if records is None else records[index])
    return answers


def learn(banks: Banks, examples: Sequence[Example]) -> Chore:
    """Works on a copy of the examples' cache, and returns the chore that puts it in its place."""
    setup, old = banks.setup, examples[0].cache
    new = replace(old, lateness=replace(old.lateness, waiting=old.lateness.waiting.copy()))
    end = old.written + len(examples)
    columns = list(accumulate((len(example.x) for example in examples), max, initial=old.columns))
    classes = list(
        accumulate((setup.classes_for(example.y) for example in examples), max, initial=old.classes)
    )
    new.columns, new.classes = columns[-1], classes[-1]
    # Rows before this one are only skimmed: whatever that leaves out has been replaced by the end.
    exact_from = 0 if setup.model.mask.pinned else end - setup.model.settling_rows
    exact_from -= exact_from % setup.model.longest_wait

    with own_settings(setup.device):
        layout = old.bank.layout if old.bank else {}
        state = old.bank.read(old.slot) if old.bank else empty_state(layout, 1, setup.device)
        shapes = map(cache(setup.shape), columns[1:], classes[1:])
        for shape, run in groupby(zip(shapes, examples, strict=True), lambda pair: pair[0]):
            alike = [example for _, example in run]
            bank = banks.banks.get((shape, setup.ring_rows(end))) or Bank(setup, shape, end, banks.fast)
            if layout != bank.layout:  # otherwise views will do, since a pass replaces what it changes
                state, layout = grow_state(state, layout, bank.layout), bank.layout
            for block, is_due in blocks(new.written, len(alike)):
                _encode(bank, new, state, alike[block], is_skimmed=new.written < exact_from)
                if is_due and new.written >= exact_from and setup.model.is_stale(state):
                    state |= setup.model.refresh(state)
    return partial(banks.overwrite, old, new, state)


def _encode(bank: Bank, stream: Cache, state: State, block: Sequence[Example], is_skimmed: bool) -> None:
    """Learn rows that go no further than the next refresh."""
    setup, model, (columns, classes), recalled = bank.setup, bank.setup.model, bank.shape, None
    x = pad_columns([example.x for example in block], columns)
    y = np.array([example.y for example in block])
    if model.recalls:
        stream.memory, own, _ = stream.memory.advance(x, [example.tokens for example in block], y, classes)
        recalled = setup.tensor(own)
    labels = setup.labels(y, classes)
    memory = _Recorded(state, model.mask, labels, recalled=recalled)

    entries, was_asked = np.zeros((len(y), bank.width)), np.zeros((len(y), 1), bool)
    for index, example in enumerate(block):
        outcome, was_asked[index] = bank.match(example._replace(cache=stream), entries[index])
        stream.lateness.settle(*outcome)
        stream.written += 1
    memory.was_asked = setup.tensor(was_asked)
    memory.given = {name: setup.tensor(entries[:, part]).to(state[name]) for name, part in bank.late.items()}

    cells, _ = scaling.scale_and_learn(setup.tensor(x), state)
    encode = model.skim if is_skimmed else model
    encode(cells, labels, cells.new_zeros(1, 1, 1), memory)
    for name in bank.late:  # skimming writes none of these
        memory.write(name, lambda _, name=name: memory.given[name])  # type: ignore[misc]
    memory.commit()


class _Recorded(ChunkMemory):
    """In the rings that are kept as predicted, the rows that were asked about bring their entries."""

    given: State
    was_asked: Tensor

    def write(self, name: str, entry: Entry) -> None:
        def either(labels: Tensor) -> Tensor:
            return torch.where(self.was_asked, self.given[name], entry(labels))

        super().write(name, either if name in self.given else entry)
