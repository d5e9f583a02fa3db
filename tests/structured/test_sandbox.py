"""No schema or pattern can end the process, or keep it busy."""

from pathlib import Path

import pytest

from forerun import ForerunError, SamplingParams
from forerun.structured import sandbox
from forerun.structured.sandbox import Sandbox

from support import fuzzing, servers, tiny
from support.scripted import assert_idle
from support.systems import WINE


def chain(count, link):
    links = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "object"}}}


def doubled(ref):
    return {"type": "object", "properties": dict.fromkeys("ab", {"minProperties": 0} | ref)}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json_schema": chain(3000, lambda ref: ref)}, "nested too deeply"),
        (
            {"json_schema": chain(2500, lambda ref: {"type": "object", "properties": {"next": ref}})},
            "nested too deeply",
        ),
        ({"json_schema": chain(40, doubled)}, "1 GB|seconds"),
        ({"regex": "a?" * 60_000}, "1 GB|seconds|too"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "nested"),
        ({"regex": "a{1000000}"}, "forces more than"),
        ({"regex": "[bc]((a{1000}){1000}){1000}"}, "too complex|forces more than"),
    ],
)
def test_what_would_crash_or_hang_is_refused_before_anything_starts(plain, monkeypatch, form, cause):
    if WINE and ("nested" in cause or "a?" in form.get("regex", "")):
        pytest.skip("wine ends only the thread whose stack overflows")
    monkeypatch.setattr(plain.session.engine, "step", None)
    with pytest.raises(ForerunError, match=f"^prompt 20: .*({cause})"):
        plain.generate(["a"] * 20, [SamplingParams()] * 19 + [SamplingParams(**form)])
    assert_idle(plain)


def test_a_long_chain_that_is_safe_still_works(plain):
    schema = chain(200, lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]})
    assert plain.generate("a", SamplingParams(json_schema=schema, max_tokens=60))[0].text == '{"a": ' * 10


def test_the_allowance_of_time_is_for_the_whole_request(monkeypatch):
    monkeypatch.setattr(sandbox, "_ask", lambda *_: ("", 0.4 * sandbox.MAX_SECONDS))
    one = Sandbox("a salt of this test's")
    assert [one.fault_of_rule(rule) for rule in ('"a"', '"b"', '"a"')] == [""] * 3
    with pytest.raises(ForerunError, match="takes more than 5 seconds"):
        one.fault_of_rule('"c"')


def test_a_result_is_remembered_within_its_salt(monkeypatch):
    asked = []
    monkeypatch.setattr(sandbox, "_ask", lambda lark, *_: asked.append(lark) or ("", 0))
    for salt in ("first tenant", "second tenant", "first tenant"):
        Sandbox(salt).fault_of_rule('"x"')
    assert len(asked) == 2


def test_a_child_that_died_while_idle_is_no_fault_of_the_next_grammar():
    assert Sandbox().fault_of_rule('"before"') == ""
    for child in sandbox._idle:
        child._process.kill()
        servers.wait_until(lambda child=child: child.status is not None)
    assert Sandbox().fault_of_rule('"after"') == ""


@pytest.mark.slow
def test_a_server_outlives_generated_requests(tmp_path):
    """`make test-fuzz` sends many more, and larger ones."""
    outcomes, _ = fuzzing.fuzz(Path(tiny.save(tmp_path)), range(250), largest=3000)
    assert outcomes.keys() == {"answered", "answered and valid", "refused"}
    assert min(map(len, outcomes.values())) > 25


@pytest.mark.parametrize("route", [servers.CHAT, servers.COMPLETE])
def test_a_response_format_is_strict_only_if_it_says_so(plain, route):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    body = {"messages": servers.HELLO} if route == servers.CHAT else {"prompt": "a"}
    with servers.in_thread(plain.with_drafter("none")) as server:
        strict, loose = (
            server.ask(
                route, body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema} | more}}
            )
            for more in ({"strict": True}, {})
        )
    assert strict.status == 400
    assert "uniqueItems in the root" in strict.text
    assert loose.status == 200
    assert '"[1, 1]"' in loose.text
