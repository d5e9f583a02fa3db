"""The automaton's step for a device. The host takes it, unless the suite runs on a real GPU."""

import random

import pytest
import torch

from forerun import ForerunError
from forerun.ops.gpu import without_collection
from forerun.suffix.device import FAILED, DeviceAutomata

from support.automaton import brute_force
from support.devices import GPU

DEVICE = "cuda" if GPU == "real" else "cpu"
ROWS, MOST = 6, 4


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


def replayable(step):
    if DEVICE == "cpu":
        return step
    with without_collection(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@pytest.mark.parametrize("symbols", [1, 2, 4, 300])
def test_one_captured_step_agrees_with_brute_force_as_requests_come_and_go(symbols):
    chance, automata, texts = random.Random(symbols), DeviceAutomata(DEVICE, ROWS, room=600), {}
    matched, drafts, accepted, counts = arrays = ints(ROWS), ints(ROWS, MOST), ints(ROWS, MOST + 1), ints(ROWS)
    lengths = automata.extend(*arrays)
    step = replayable(lambda: automata.extend(*arrays))
    for _ in range(100):
        request = chance.randrange(5)
        if request not in texts:
            texts[request] = chance.choices(range(symbols), k=chance.randint(0, 60))
            automata.add_request(request, texts[request])
        elif len(texts) > 1 and chance.random() < 0.1:
            automata.remove_request(request)
            del texts[request]
        batch = chance.sample(list(texts), chance.randint(1, len(texts)))
        new = [chance.choices(range(symbols), k=MOST + 1) for _ in range(ROWS)]
        sizes = [chance.randint(0, MOST + 1) for _ in range(ROWS)]
        accepted.copy_(torch.tensor(new))
        counts.copy_(torch.tensor(sizes))
        automata.prepare(batch)
        step()
        expected = [(0, [0] * MOST, 0)] * ROWS  # in the rows that pad the batch
        for row, request in enumerate(batch):
            texts[request] += new[row][: sizes[row]]
            length, draft = brute_force(texts[request], MOST)
            expected[row] = length, draft + [0] * (MOST - len(draft)), len(draft)
        assert list(zip(matched.tolist(), drafts.tolist(), lengths.tolist(), strict=True)) == expected


def test_a_full_automaton_or_a_wrong_count_shows_in_its_own_row():
    automata = DeviceAutomata(DEVICE, room=2)
    for name in "abcde":
        automata.add_request(name, [0, 0])
    automata.prepare("abcde")
    automata.remove_request("e")
    matched, drafts = ints(5), ints(5, 2) + 9
    lengths = automata.extend(
        matched, drafts, ints(5, 3), torch.tensor([3, 2, -1, 4, 1], dtype=torch.int32, device=DEVICE)
    )
    assert (matched.tolist(), lengths.tolist()) == ([FAILED, 3, FAILED, FAILED, 0], [0, 1, 0, 0, 0])
    assert not drafts.any()


def test_a_new_request_may_take_the_id_of_an_old_one():
    automata, matched = DeviceAutomata(DEVICE), ints(1)
    for text, length in (([1, 1, 1], 2), ([1, 2], 0), ([3, 4, 3], 1)):
        automata.add_request("a", text)
        automata.prepare(["a"])
        automata.extend(matched, ints(1, 2), ints(1, 3), ints(1))
        assert matched.item() == length
        automata.remove_request("a")


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda automata: automata.add_request("a", [1]), "already added"),
        (lambda automata: automata.prepare(["d"]), "not been added"),
        (lambda automata: automata.prepare("abc"), "max_batch is 2"),
        (lambda automata: automata.extend(ints(1), ints(1, 2), ints(1, 3), ints(1)), "from 2 to 2"),
        (lambda automata: automata.extend(ints(2), ints(2, 2), ints(3, 3), ints(2)), "same count"),
        (lambda automata: automata.extend(ints(2).long(), ints(2, 2), ints(2, 3), ints(2)), "match_len_out must"),
        (lambda automata: automata.extend(ints(2), ints(3, 2).T, ints(2, 3), ints(2)), "draft_out must"),
        (lambda automata: automata.extend(ints(2), ints(2, 2), [[1], [1]], ints(2)), "accepted_in must"),
        (lambda _: DeviceAutomata("cuda:99"), "not available"),
        (lambda _: DeviceAutomata("meta"), "no automaton for meta"),
    ],
)
def test_misuse_is_named(misuse, cause):
    automata = DeviceAutomata(DEVICE, max_batch=2)
    for name in "abc":
        automata.add_request(name, [1, 2])
    automata.prepare("ab")
    with pytest.raises(ForerunError, match=cause):
        misuse(automata)
