"""The sequences that have no place in the batch, with a queue for each request."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping

from forerun.sequence import Sequence


class WaitQueue:
    def __init__(self) -> None:
        # The one that has waited longest comes first.
        self._requests: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()
        self._numbers = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._requests.values())

    def add_request(self, seqs: Iterable[Sequence]) -> None:
        number = next(self._numbers)
        for seq in seqs:
            seq.request = number
            self._append(seq)

    def put_first(self, seq: Sequence) -> None:
        """A request that has others waiting keeps its turn."""
        was_waiting = seq.request in self._requests
        self._append(seq)
        self._requests[seq.request].move_to_end(seq, last=False)
        if not was_waiting:
            self._requests.move_to_end(seq.request, last=False)

    def take(self, seq: Sequence) -> None:
        """It gets a place, so its request goes to the back. One that needs much room is then not passed for ever."""
        self.discard(seq)
        if seq.request in self._requests:
            self._requests.move_to_end(seq.request)

    def discard(self, seq: Sequence) -> None:
        if seq in (queue := self._requests.get(seq.request, OrderedDict())):
            self._length -= 1
            del queue[seq]
            if not queue:
                del self._requests[seq.request]

    def next_in_turn(self, count: int, places: Mapping[int, int]) -> list[Sequence]:
        """Each is of the request that then has the fewest places, or of the first such. `places` are held now."""
        requests = itertools.islice(self._requests.items(), count + len(places))  # that is `count` with no place
        queues = [enumerate(queue, places.get(number, 0)) for number, queue in requests]
        return [seq for _, seq in itertools.islice(heapq.merge(*queues, key=lambda turn: turn[0]), count)]

    def _append(self, seq: Sequence) -> None:
        queue = self._requests.setdefault(seq.request, OrderedDict())
        self._length += seq not in queue
        queue[seq] = None
