"""A small network that belongs to one stream, and takes a few gradient steps on its stored rows.

Two read-outs each correct a linear path, which learns by itself. The first is weighed by a code that each
block of rows has, so that one network holds several concepts, and the second is the same at all times.
The gradients are written out, since autograd would more than double the cost of so small a step.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tfmcache.models.long_memory.arrays import empty, grown, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.links import Link

LAYERS = ("first", "second", "output", "linear")  # each is (3, inputs + 1, ...), with its bias in row 0
LEARNER, SQUARES, AVERAGE = range(
    3
)  # the weights being trained, RMSprop's state, and the weights that answer
SQUARES_RATE = 1e-3
AVERAGE_RATES = {"first": 0.25, "second": 0.25, "output": 0.25, "linear": 0.1}  # per block
AVERAGE_PERIOD, AVERAGE_STEPS = 4, 64  # where the link averages by steps
LOYALTY = 2.0  # nats in favour of the previous block's code

Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # inputs, added logits, blocks, labels


class FastWeights:
    velocity = empty(0)  # of all layers in a row, while there is momentum

    def __init__(self) -> None:
        self.first, self.second, self.linear = empty(3, 0, 0), empty(3, 0, 0), empty(3, 0, 0)
        self.output = empty(3, 0, 0, 0)  # (3, width + 1, code width + 1, classes)
        self.codes = empty(2, 0, 0)  # (LEARNER or SQUARES, blocks, code width)
        self.steps, self.velocity = np.zeros((), np.int64), empty(0)
        self.read_outs = empty(0, 0, 0)  # for the concepts that a row can choose from

    def make_room(self, inputs: int, classes: int, config: LongMemoryConfig) -> None:
        if not self.steps:
            random, width = np.random.default_rng(0), config.width

            def layer(*shape: int) -> np.ndarray:
                weights = random.uniform(-1, 1, shape).astype(np.float32) / np.float32(shape[0] ** 0.5)
                return np.stack([weights, 0 * weights, weights])

            self.first, self.second = layer(inputs + 1, width), layer(width + 1, width)
            self.output = layer(width + 1, config.code_width + 1, classes)
            self.linear = empty(3, inputs + 1, classes)
            self.codes = layer(config.code_width, 1)[:2].reshape(2, 1, -1) * np.float32(3**0.5)
        for name, axis, size in (
            ("first", 1, inputs + 1),
            ("linear", 1, inputs + 1),
            ("linear", 2, classes),
            ("output", 3, classes),
        ):
            old = getattr(self, name)
            if old.shape[axis] < size:  # new weights start at zero, with a step of the usual size
                new = grown(old, size, axis)
                np.moveaxis(new, axis, 1)[SQUARES, old.shape[axis] :] = old[SQUARES].mean()
                setattr(self, name, new)

    def hidden(self, inputs: np.ndarray, which: int = AVERAGE) -> tuple[np.ndarray, np.ndarray]:
        first = _affine(inputs, self.first[which])
        second = _affine(np.maximum(first, 0, out=first), self.second[which])
        return first, np.maximum(second, 0, out=second)

    def read_outs_for(self, codes: np.ndarray) -> np.ndarray:
        """The output layer for these codes, then the timeless one: (width + 1, codes + 1, classes)."""
        output = self.output[AVERAGE]
        return np.concatenate([codes @ output[:, :-1], output[:, -1:]], 1)

    def outputs(self, inputs: np.ndarray, read_outs: np.ndarray) -> np.ndarray:
        """(rows, read-outs, classes)."""
        return _affine(self.hidden(inputs)[1], read_outs).reshape(len(inputs), *read_outs.shape[1:])

    def own_outputs(self, inputs: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """(2, rows): the first half of the inputs under its blocks' codes, and the second under none.

        Blocks count back from the newest, which is 0.
        """
        coded, timeless = self.outputs(inputs, self.output[AVERAGE]).reshape(2, len(blocks), -1)
        codes = self.codes[LEARNER][::-1].take(blocks, 0, mode="clip")
        return np.stack([np.einsum("rc,rc->r", coded[:, :-1], codes), timeless[:, -1]])

    def logits(self, inputs: np.ndarray, read_outs: np.ndarray) -> np.ndarray:
        """(rows, read-outs + 1, classes); the last is the linear path's."""
        linear = _affine(inputs, self.linear[AVERAGE])[:, None]
        return np.concatenate([self.outputs(inputs, read_outs) + linear, linear], 1)

    def add_block(
        self, inputs: np.ndarray, added: np.ndarray, y: np.ndarray, blocks: int, link: Link
    ) -> None:
        """A new block starts from the stored codes that explain it best. Only the newest `blocks` stay."""
        codes = self.codes[LEARNER]
        outputs = self.outputs(inputs, self.output[AVERAGE])
        added = added + _affine(inputs, self.linear[AVERAGE])
        logits = outputs[:, :-1].transpose(0, 2, 1) @ codes.T + added[..., None]  # (rows, classes, codes)
        fit = link.fit(logits, y)
        fit[-1] += LOYALTY
        newest = np.stack([softmax(fit) @ codes, self.codes[SQUARES, -1]])
        self.codes = np.concatenate([self.codes, newest[:, None]], 1)[:, -blocks:]

    def concepts(self, count: int) -> np.ndarray:
        """The newest code, and the centres of the clusters of the others."""
        codes = self.codes[LEARNER]
        if count == 1:
            return codes[-1:]
        distances = [np.square(codes - codes[-1]).sum(1)]
        while len(distances) < count - 1:
            distances.append(np.square(codes - codes[np.min(distances, 0).argmax()]).sum(1))
        members = np.argmin(distances, 0) == np.arange(count - 1)[:, None]
        centres = (members @ codes + 1e-3 * codes[-1]) / (members.sum(1, keepdims=True) + 1e-3)
        return np.concatenate([codes[-1:], centres], dtype=np.float32)

    def train(
        self, batches: Iterable[Batch], decay: float, config: LongMemoryConfig, link: Link
    ) -> Iterator[None]:
        """Yields after each step. The arrays that it starts from stay as they are."""
        # All weights lie in one row, so that a step is a few calls. The layers become views of it.
        names = (*LAYERS, "codes")
        ends = np.cumsum([getattr(self, name)[0].size for name in names]).tolist()
        parts = {name: slice(start, end) for name, start, end in zip(names, [0, *ends], ends, strict=False)}
        state, (gradient, scratch) = empty(3, ends[-1]), np.empty((2, ends[-1]), np.float32)
        gradients = {}
        for name, part in parts.items():
            old = getattr(self, name)
            state[: len(old), part] = old.reshape(len(old), -1)
            setattr(self, name, state[: len(old), part].reshape(old.shape))
            gradients[name] = gradient[part].reshape(old.shape[1:])
        (weights, squares, average), hidden, deep, layers = state, *map(slice, ends[1:4])
        rates = [
            (deep, config.rate),
            (parts["linear"], config.linear_rate),
            (parts["codes"], config.code_rate),
        ]
        if config.momentum:
            self.velocity = self.velocity.copy() if len(self.velocity) == ends[3] else empty(ends[3])

        for batch in batches:
            self.gradients(*batch, config.code_smoothness, link, gradients)
            self.steps = self.steps + 1
            steps = int(self.steps)
            np.multiply(gradient, gradient, out=scratch)
            scratch -= squares
            scratch *= SQUARES_RATE
            squares += scratch
            if config.momentum:
                self.velocity *= config.momentum
                gradient[layers] *= 1 - config.momentum
                self.velocity += gradient[layers]
                gradient[layers] = self.velocity
            gradient /= np.add(np.sqrt(squares, out=scratch), 1e-8, out=scratch)
            for part, rate in rates:
                gradient[part] *= rate * (1 - (1 - SQUARES_RATE) ** steps) ** 0.5
            weights -= gradient
            weights[deep] *= 1 - config.rate * decay
            if limit := config.rate * config.sparsity:
                weights[hidden] -= weights[hidden].clip(-limit, limit, out=scratch[hidden])
            if config.input_sparsity:
                first, limit = (
                    self.first[LEARNER, 1:],
                    config.rate * config.input_sparsity * decay * config.width**0.5,
                )
                first *= np.maximum(1 - limit / np.sqrt(np.einsum("iw,iw->i", first, first) + 1e-18), 0)[
                    :, None
                ]
            if link.averages_steps and steps % AVERAGE_PERIOD == 0:
                rate = AVERAGE_PERIOD / min(AVERAGE_STEPS, (steps + 2 * AVERAGE_PERIOD) / 3)
                average[layers] += rate * (weights[layers] - average[layers])
            yield
        for name in () if link.averages_steps else LAYERS:
            layer, young = getattr(self, name), 1 / self.codes.shape[1]
            layer[AVERAGE] += max(AVERAGE_RATES[name], young) * (layer[LEARNER] - layer[AVERAGE])
        self.read_outs = self.read_outs_for(self.concepts(config.concepts))

    def gradients(
        self,
        inputs: np.ndarray,
        added: np.ndarray,
        blocks: np.ndarray,
        y: np.ndarray,
        smoothness: float,
        link: Link,
        into: dict[str, np.ndarray],
    ) -> None:
        rows, codes, output = len(inputs), self.codes[LEARNER], self.output[LEARNER]
        first, second = self.hidden(inputs, LEARNER)
        outputs = _affine(second, output).reshape(rows, *output.shape[1:])
        code, by_code = codes[blocks], outputs[:, :-1]
        linear = _affine(inputs, self.linear[LEARNER])
        errors = link.errors(
            np.stack([(code[:, None] @ by_code)[:, 0], outputs[:, -1], 0 * linear]) + (linear + added), y
        )
        coded, timeless, linear = errors / rows

        at_output = np.concatenate(
            [code[..., None] * coded[:, None], link.timeless_weight * timeless[:, None]], 1
        )
        at_output = at_output.reshape(rows, -1)
        at_second = at_output @ output[1:].reshape(len(output) - 1, -1).T
        at_second *= np.sign(second)
        at_first = at_second @ self.second[LEARNER, 1:].T
        at_first *= np.sign(first)
        at_codes = into["codes"]
        at_codes.fill(0)
        starts = np.append(0, np.flatnonzero(blocks[1:] != blocks[:-1]) + 1)  # a batch is in order of arrival
        at_codes[blocks[starts]] = np.add.reduceat((by_code @ coded[..., None])[..., 0], starts)
        jumps = codes[1:] - codes[:-1]
        jumps *= smoothness / len(codes) / np.sqrt(np.square(jumps).sum(1, keepdims=True) + 1e-3)
        at_codes[1:] += jumps
        at_codes[:-1] -= jumps
        _affine_gradient(inputs, at_first, into["first"])
        _affine_gradient(first, at_second, into["second"])
        _affine_gradient(second, at_output, into["output"])
        _affine_gradient(inputs, linear, into["linear"])


def _affine(inputs: np.ndarray, layer: np.ndarray) -> np.ndarray:
    layer = layer.reshape(len(layer), -1)
    outputs = inputs @ layer[1:]
    outputs += layer[0]
    return outputs


def _affine_gradient(inputs: np.ndarray, errors: np.ndarray, into: np.ndarray) -> None:
    into = into.reshape(len(into), -1)
    np.matmul(np.ones(len(errors), errors.dtype), errors, out=into[0])
    np.matmul(inputs.T, errors, out=into[1:])
