"""How a job feeds the engine."""

import itertools

from forerun import LLM, SamplingParams
from forerun.batch import job
from forerun.batch.lines import Line
from forerun.batch.pipeline import Pipeline, Started, sequences_at_once
from forerun.batch.prompts import RowSettings
from forerun.batch.worker import Worker, row_choices
from forerun.ops import PAGE_SLOTS
from forerun.planner import PassCosts

from support import tiny


def test_the_number_at_once_is_where_more_rows_stop_being_cheaper():
    assert sequences_at_once(PassCosts({1: 0.1, 8: 0.1, 16: 0.2})) == 8
    assert sequences_at_once(PassCosts({1: 0.1, 24: 0.1, 48: 0.2})) == 24
    assert sequences_at_once(PassCosts({1: 0.1, 256: 0.1})) > 60


def test_the_first_result_needs_only_the_first_lines(target):
    worker, read = Worker(LLM(target).session, "tiny", RowSettings(SamplingParams(max_tokens=3))), itertools.count()
    endless = (Line(number, number, "id", body="hello") for number in read)
    assert all(result["response"] for _, result in itertools.islice(worker.answer(endless), 200))
    assert next(read) <= 200 + 64


def test_a_shared_preamble_is_computed_once_and_replies_are_drafted_from_each_other(target, plain):
    session, settings = LLM(target).session, RowSettings(SamplingParams(max_tokens=30), "Some words. " * 20)
    (pipeline := Pipeline(session)).at_once = 4
    prompts = [f"{number % 4} is next" for number in range(12)]
    replies = pipeline.run(prompts, lambda text: Started(row_choices(session, settings, text), lambda done: done[0]))
    prompts, done = zip(*replies, strict=True)
    chats = [[{"role": "system", "content": settings.system}, {"role": "user", "content": text}] for text in prompts]
    assert [one.token_ids for one in done] == [one.token_ids for one in plain.chat(chats, settings.params)]
    assert sorted(one.stats.cached_tokens for one in done)[1] >= len(settings.system) - PAGE_SLOTS
    assert sum(one.stats.accepted for one in done) > 30


def test_a_step_that_fails_costs_only_the_requests_under_way(target, monkeypatch):
    session = LLM(target, "none").session
    worker, step = Worker(session, "tiny", RowSettings(SamplingParams(max_tokens=2))), session.engine._step
    worker._pipeline.at_once, steps = 2, itertools.count()
    monkeypatch.setattr(session.engine, "_step", lambda *arguments: step(*arguments) if next(steps) else 1 / 0)
    results = dict(worker.answer(Line(number, number, "id", body="a") for number in range(4)))
    assert [bool(results[number]["response"]) for number in range(4)] == [False, False, True, True]


def test_progress_has_the_rate_and_the_time_left(forerun, tmp_path, monkeypatch):
    (source := tmp_path / "in.txt").write_text("a\n" * 50)
    seconds = itertools.count(step=5)
    monkeypatch.setattr(job, "time", type("Clock", (), {"monotonic": lambda: next(seconds)}))
    log = forerun("batch", source, tmp_path / "out.csv", "-m", tiny.save(tmp_path / "m"), "--max-tokens", 1)[2]
    assert "10 of 50 requests are done, at 12.0 a minute; about 3 min left" in log


def test_the_cache_does_not_grow_with_the_job(target):
    session = LLM(target).session
    worker = Worker(session, "tiny", RowSettings(SamplingParams(max_tokens=1)))
    worker._pipeline.at_once, pages = 4, set()
    session.engine.listeners.append(
        lambda _: pages.update(*(one.pages for one in session.engine.scheduler.running.values()))
    )
    assert len(list(worker.answer(Line(number, number, "id", body=f"{number} " * 20) for number in range(200)))) == 200
    assert 4 < len(pages) < 60
