"""Fading counts of the labels of each identifier and word, and a small regression that weighs them."""

from collections.abc import Sequence

import numpy as np

from tfmcache.limits import TOKEN_SLOTS, WORD_SLOT
from tfmcache.models.long_memory.arrays import empty, grown, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.indicators import FEW_VALUES

# A token is a value's number times TOKEN_SLOTS, plus its slot: its column, or WORD_SLOT.
Tokens = Sequence[Sequence[int]] | None  # for each row, those that its cells cannot show

LARGEST = 2**52  # from here on, a value's number is a hash of its bits
MOST_SLOTS = 32  # that are read: those whose values tell the label, then those with the most values
TELLING = 5  # standard errors
PSEUDO_COUNTS = np.array([0.3, 5], np.float32)[:, None]  # each slot's evidence comes bold and cautious
START_WEIGHT, START_PRECISION = 0.2, 2.0
WEIGHT_HORIZON = 8192  # rows
NEWTON_STEPS = 3
TALLY_REACH = 5  # in spreads of a numeric target


class Tallies:
    def __init__(self) -> None:
        self.tokens = empty(0, dtype=np.int64)  # sorted
        self.counts = empty(0, 0)  # (tokens, classes)
        self.totals, self.log_shares = empty(0), empty(0)  # (classes,), of rows
        self.distinct = empty(0, dtype=np.int64)  # tokens per column and then of words; -1 for a measurement
        self.slots = empty(0, dtype=np.int64)  # those that are read, ascending
        self.weights, self.precision = np.zeros(0), np.zeros((0, 0))  # of each slot's evidence

    def read(self, x: np.ndarray, tokens: Tokens) -> np.ndarray:
        """What the rows' tokens add to the logits, (rows, classes)."""
        if not len(self.slots):
            return empty(len(x), len(self.log_shares))
        return self.weights.astype(np.float32) @ self._evidence(x, tokens)

    def learn(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        config: LongMemoryConfig,
        known: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns what these rows' tokens added to the logits before they were counted.

        With `known` logits (rows, classes), tokens are weighed by what they add to those.
        """
        shares = self._shares(y)
        logits = empty(len(y), len(self.log_shares))
        if len(self.slots):
            evidence = self._evidence(x, tokens)
            logits = self.weights.astype(np.float32) @ evidence
            self._weigh(
                evidence, y, self.log_shares + (0 if known is None else grown(known, logits.shape[1]))
            )
        self._count(x, tokens, shares, config)
        self._choose_slots()
        self.widen(0)
        return logits

    def widen(self, classes: int) -> None:
        self.counts, self.totals = grown(self.counts, classes), grown(self.totals, classes)
        self.log_shares = _log_shares(self.totals)

    def _shares(self, y: np.ndarray) -> np.ndarray:
        """What each row adds to its tokens' counts, (rows, classes)."""
        self.widen(int(y.max()) + 1)
        return np.eye(len(self.totals), dtype=np.float32)[y]

    def _contrast(self, counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The log of each class's count over what chance would give."""
        return np.log((counts + PSEUDO_COUNTS) / (expected + PSEUDO_COUNTS))

    def _evidence(self, x: np.ndarray, tokens: Tokens) -> np.ndarray:
        """(rows, slots * 2, classes): how each slot's counts differ from chance."""
        rows, found = _tokens_of(x, tokens, self.slots[self.slots < x.shape[1]])
        at = np.minimum(self.tokens.searchsorted(found), len(self.tokens) - 1)
        slot = np.minimum(self.slots.searchsorted(found % TOKEN_SLOTS), len(self.slots) - 1)
        known = (self.tokens[at] == found) & (self.slots[slot] == found % TOKEN_SLOTS)
        counts = self.counts[at[known], None]
        expected = counts.sum(-1, keepdims=True) * (self.totals / self.totals.sum())
        cell = rows[known] * len(self.slots) + slot[known]
        sums = empty(len(x) * len(self.slots), len(PSEUDO_COUNTS), len(self.log_shares))
        np.add.at(sums, cell, self._contrast(counts, expected))
        if self.slots[-1] == WORD_SLOT:  # a text's words are far from independent
            sums /= np.sqrt(np.bincount(cell, minlength=len(sums)).clip(1))[:, None, None]
        return sums.reshape(len(x), -1, len(self.log_shares))

    def _weigh(self, evidence: np.ndarray, y: np.ndarray, known: np.ndarray) -> None:
        """An online Newton step: fit these rows, and stay near what earlier rows settled."""
        features = evidence.astype(np.float64)  # (rows, weights, classes)
        prior, weights = self._prior(len(y)), self.weights
        for _ in range(NEWTON_STEPS):
            probabilities = softmax(known + weights @ features)[:, None]
            centred = features - (features * probabilities).sum(-1, keepdims=True)
            precision = prior + np.tensordot(centred * probabilities, centred, ([0, 2], [0, 2]))
            descent = centred[np.arange(len(y)), :, y].sum(0) - prior @ (weights - self.weights)
            step = np.linalg.solve(precision, descent)
            weights = weights + step / max(1, np.abs(step @ centred).max() / 4)  # Newton overshoots when sure
        self.weights, self.precision = weights, precision

    def _prior(self, rows: int) -> np.ndarray:
        kept = np.exp(-rows / WEIGHT_HORIZON)
        return kept * self.precision + (1 - kept) * START_PRECISION * np.eye(len(self.weights))

    def _count(self, x: np.ndarray, tokens: Tokens, shares: np.ndarray, config: LongMemoryConfig) -> None:
        x = grown(x, len(self.distinct) - 1, fill=np.nan)  # a relearned store may have lost a column
        # Words stay last when columns are added.
        words, distinct = self.distinct[-1:].sum(), grown(self.distinct[:-1], x.shape[1])
        distinct = np.where((x % 1 > 0).any(0), -1, distinct)
        rows, found = _tokens_of(x, tokens, np.flatnonzero(distinct >= 0))
        unique, which = np.unique(found, return_inverse=True)
        at = self.tokens.searchsorted(unique)
        is_new = self.tokens.searchsorted(unique, "right") == at
        new_slots = np.minimum(unique[is_new] % TOKEN_SLOTS, len(distinct))
        self.distinct = np.append(distinct, words) + np.bincount(new_slots, minlength=len(distinct) + 1)
        if is_new.any():
            self.tokens = np.insert(self.tokens, at[is_new], unique[is_new])
            self.counts = np.insert(self.counts, at[is_new], 0, 0)
        kept = np.float32(np.exp(-len(x) / config.tally_horizon))
        self.counts, self.totals = self.counts * kept, self.totals * kept
        at, (row, label) = self.tokens.searchsorted(unique)[which], shares[rows].nonzero()
        np.add.at(self.counts, (at[row], label), shares[rows[row], label])
        np.add.at(self.totals, shares.nonzero()[1], shares[shares > 0])

        room = int(config.tally_megabytes * 1e6) // (8 + 4 * len(self.totals))
        if len(self.tokens) > room:  # the faintest go, an eighth of the room at a time
            strongest = np.sort(np.argsort(-self.counts.sum(1), kind="stable")[: room * 7 // 8])
            self.tokens, self.counts = self.tokens[strongest], self.counts[strongest]

    def _choose_slots(self) -> None:
        """Columns with few values are left to the fast weights, which see how they combine."""
        many = np.flatnonzero(self.distinct > FEW_VALUES)
        doublings = np.log2(self.distinct[many]).astype(int)  # coarse, so that the choice seldom changes
        if len(many) > MOST_SLOTS:
            many = many[np.lexsort((-doublings, ~self._tells()[many]))[:MOST_SLOTS]]
        slots = np.sort(many)
        slots[slots == len(self.distinct) - 1] = WORD_SLOT
        if not np.array_equal(slots, self.slots):
            old, new = (
                np.isin(these, those).repeat(len(PSEUDO_COUNTS))
                for these, those in ((self.slots, slots), (slots, self.slots))
            )
            weights, precision = np.full(len(new), START_WEIGHT), START_PRECISION * np.eye(len(new))
            weights[new], precision[np.ix_(new, new)] = self.weights[old], self.precision[np.ix_(old, old)]
            self.slots, self.weights, self.precision = slots, weights, precision

    def _tells(self) -> np.ndarray:
        """For each slot, whether two rows with one token share their label more often than by chance."""
        sizes = np.einsum("tc->t", self.counts)
        repeated = np.flatnonzero(sizes > 1.5)
        sizes, squares = sizes[repeated], np.square(self.counts[repeated]).sum(1)
        slot = np.minimum(self.tokens[repeated] % TOKEN_SLOTS, len(self.distinct) - 1)
        pairs, alike = (
            np.bincount(slot, n - sizes, len(self.distinct)) / 2 for n in (sizes * sizes, squares)
        )
        chance = np.exp(2 * _log_shares(self.totals)).sum()
        return alike - chance * pairs > TELLING * np.sqrt(pairs * chance * (1 - chance) + 1)


class MeanTallies(Tallies):
    """For a target near unit spread. A row splits its count in two, and the difference is its target."""

    def widen(self, classes: int) -> None:
        self.counts, self.totals = grown(self.counts, 2), grown(self.totals, 2)
        self.log_shares = empty(1)  # the target is centred

    def _shares(self, y: np.ndarray) -> np.ndarray:
        self.widen(1)
        return (0.5 + np.outer(y / TALLY_REACH, [-0.5, 0.5])).clip(0, 1).astype(np.float32)

    def _contrast(self, counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """How far each token's mean lies from the mean of all, shrunk."""
        return TALLY_REACH * np.diff(counts - expected) / (counts.sum(-1, keepdims=True) + PSEUDO_COUNTS)

    def _weigh(self, evidence: np.ndarray, y: np.ndarray, known: np.ndarray) -> None:
        features = evidence[..., 0].astype(np.float64)
        self.precision = self._prior(len(y)) + features.T @ features
        errors = (y - y.mean()).clip(-TALLY_REACH, TALLY_REACH) - features @ self.weights
        self.weights = self.weights + np.linalg.solve(self.precision, errors @ features)

    def _tells(self) -> np.ndarray:
        """For each slot, whether the targets of two rows with one token are correlated."""
        sizes = np.einsum("tc->t", self.counts)
        sums = TALLY_REACH * np.diff(self.counts - np.outer(sizes, self.totals / self.totals.sum()))[:, 0]
        slot = np.minimum(self.tokens % TOKEN_SLOTS, len(self.distinct) - 1)
        pairs, alike = (
            np.bincount(slot, (n * n - sizes) * (sizes > 1.5), len(self.distinct)) / 2 for n in (sizes, sums)
        )
        return alike > TELLING * np.sqrt(pairs + 1)


def _log_shares(totals: np.ndarray) -> np.ndarray:
    return np.log((totals + 0.1) / (totals + 0.1).sum())


def _tokens_of(x: np.ndarray, given: Tokens, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers and tokens: the given ones, and one for each other cell of these columns."""
    usable = np.abs(x) <= 2.0**64  # no identifier is longer
    given = () if given is None else given
    rows = np.array([row for row, tokens in enumerate(given) for _ in tokens], np.int64)
    tokens = np.array([token for tokens in given for token in tokens], np.int64)
    if len(tokens):
        of_cell = tokens % TOKEN_SLOTS < x.shape[1]
        usable[rows[of_cell], tokens[of_cell] % TOKEN_SLOTS] = False
    cell_rows, which = usable[:, columns].nonzero()
    values = x[cell_rows, columns[which]]
    numbers = np.where(np.abs(values) < LARGEST, values, values.view(np.int64) % (LARGEST - 1))
    cells = numbers.astype(np.int64) * TOKEN_SLOTS + columns[which]
    return np.concatenate([cell_rows, rows]), np.concatenate([cells, tokens])
