"""No template takes much time or memory, and the bounds change nothing that an ordinary one writes."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun import LLM, ForerunError, SamplingParams
from forerun.loader.tokenizer import template_work
from forerun.loader.tokenizer.chat_template import render
from forerun.loader.tokenizer.template_work import TemplateLimitError
from forerun.replies.dialect import call_form_of, takes_several_calls

from support.servers import HELLO
from support.sessions import conversation, model_with
from support.work import lines_run

FOR_EVER = "{% for a in range(100000) %}{% for b in range(100000) %}BODY{% endfor %}{% endfor %}"
LARGE = "{% set s = 'ab' * 50000 %}"
DIGITS = "{% set l = range(20000) | list %}"


def repeated(start, step, then="", times=60):
    loop = f"{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{then}"


def shared(then, step="[n.x, n.x]"):
    """A small value that is huge as a tree."""
    return repeated("1", step, then)


GREEDY = [
    FOR_EVER.replace("BODY", ""),
    FOR_EVER.replace("BODY", "a"),
    FOR_EVER.replace("range(100000) %}BODY", "range(100000) if b < 0 %}"),
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "{% for n in [60] recursive %}{{ loop([n - 1, n - 1]) if n }}{% endfor %}",
    *(
        repeated("'a'", step)
        for step in ("n.x + n.x", "n.x ~ n.x", "n.x * 2", "'%s%s' % (n.x, n.x)", "[n.x, n.x] | join")
    ),
    *(repeated("'a'", step) for step in ("n.x.replace('a', 'aa')", "n.x | tojson", "'{0}{0}'.format(n.x)")),
    repeated("[1]", "n.x + n.x"),
    repeated("3", "n.x * n.x"),
    LARGE + repeated("[]", "[n.x, s ~ _]", times=100000),
    LARGE + repeated("[]", "[n.x, (s ~ ',').split(',')[0]]", times=100000),
    LARGE + repeated("[]", "[n.x, s[1:]]", times=100000),
    LARGE + "{% for _ in range(9999) %}{{ s }}{% endfor %}",
    *(LARGE + f"{{{{ {one} }}}}" for one in ("s | replace('a', s)", "s | join(s)", "s.join(s)", "s.strip(s[:-1] * 9)")),
    *(LARGE + f"{{{{ {one} }}}}" for one in ("s.encode('punycode')", "s | map('center', 9999) | list | length")),
    *(LARGE + f"{{{{ {one} }}}}" for one in ("s | wordwrap(1, wrapstring=s)", "s | replace('a', '\\n') | indent(s)")),
    *(DIGITS + FOR_EVER.replace("BODY", f"{{{{ '' if {one} }}}}") for one in ("-1 in l", "l == l[:]", "l | max < 0")),
    *(shared(f"{{{{ {one} }}}}") for one in ("n.x", "n.x | tojson", "n.x ~ ''", "raise_exception(n.x)", "{}[n.x].a")),
    *(shared(f"{{{{ {one} }}}}", "(n.x, n.x)") for one in ("{n.x: 1}", "n.x in {}", "{}.get(n.x)", "dict([(n.x, 1)])")),
    *(f"{{{{ {one} }}}}" for one in ("9 ** (9 ** 9)", "'a' * 10 ** 10", "[1] * 10 ** 10", "'a' | center(10 ** 10)")),
    *(f"{{{{ {one} }}}}" for one in ("'%9999999999d' % 1", "'%*d' % (10 ** 10, 1)", "'{:9999999999}'.format(1)")),
    *(
        f"{{{{ {one} }}}}"
        for one in ("'{:{}}'.format(1, 10 ** 10)", "'\\t'.expandtabs(10 ** 9)", "'a'.zfill(10 ** 10)")
    ),
    *(f"{{{{ {one} }}}}" for one in ("[1] | tojson(indent=10 ** 10)", "[1] | batch(10 ** 10, 0) | list")),
    *(
        f"{{{{ {one} }}}}"
        for one in ("1 | round(-10 ** 9)", "strftime_now('%9999999999Y')", "([[1]] * 99999) | sum(start=[])")
    ),
    "{{ 1 }}" * 40000,
    "{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}",
]


@pytest.fixture
def small_bounds(monkeypatch):
    for name in ("_STEPS", "_BYTES"):
        monkeypatch.setattr(template_work, name, getattr(template_work, name) // 20)


@pytest.mark.parametrize("source", GREEDY, ids=lambda source: source[-60:])
def test_a_greedy_template_is_stopped_with_little_memory(source, small_bounds):
    if is_traced := len(source) < 1000:
        tracemalloc.start()
    try:
        with pytest.raises(TemplateLimitError):
            render(source, HELLO)
        assert tracemalloc.get_traced_memory()[1] < 8e6 or not is_traced
    finally:
        tracemalloc.stop()


def test_the_error_blames_the_template_whichever_tokenizer_renders_it(target):
    llm = LLM(target)
    llm.tokenizer.chat_template = repeated("messages[0].content", "n.x + n.x")  # it is transformers' from here on
    with pytest.raises(ForerunError, match=r"the chat template of .* takes too much memory; give the model another"):
        llm.chat(HELLO, SamplingParams(max_tokens=1))
    assert len(llm.generate("a", SamplingParams(max_tokens=1))[0].token_ids) == 1


def test_probing_at_a_servers_start_ends_too(small_bounds):
    model = model_with(FOR_EVER.replace("BODY", "{# tool_calls #}"))
    assert (call_form_of(model), takes_several_calls(model)) == (None, False)


def test_a_long_conversation_has_room_for_a_template_that_gathers_its_text(small_bounds):
    source = "{% set n = namespace(x='') %}{% for m in messages %}{% set n.x = n.x + m.content %}{% endfor %}{{ n.x }}"
    assert render(source, [{"role": "user", "content": "a" * 2000}] * 1000) == "a" * 2_000_000


def test_a_quadratic_template_gets_no_more_work_for_a_longer_conversation():
    work = template_work.Work({"messages": ["a" * 1000] * 8000})
    work.spend(40_000_000)
    with pytest.raises(TemplateLimitError, match="takes too long"):
        work.spend(10_000_000)


SEARCHES = [
    "{% for j in range(at - 1, -1, -1) %}{% if not n.x %}"
    "{% set n.x = messages[j].role == 'assistant' and j %}{% endif %}",
    "{% for j in range(at, messages | length) %}{% if n.x %}"
    "{% elif messages[j].role == 'tool' %}{% set n.x = j %}{% endif %}",
    "{% for later in messages[at + 1:] %}"
    "{% if later.role == 'user' and 'x' not in later %}{% set n.x = true %}{% endif %}",
]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_for_each_message_takes_linear_work_and_finds_the_same(search):
    source = "{% for m in messages %}{% set at = loop.index0 %}{% set n = namespace(x=false) %}"
    source += search + "{% endfor %}{{ n.x }},{% endfor %}"
    messages = conversation("UCTCTAUAUCTCTCT")
    assert render(source, messages) == ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)
    small, large = (lines_run(lambda n=n: render(source, conversation("U" + "CT" * n))) for n in (50, 200))
    assert large < 4.5 * small


def test_ordinary_expressions_give_what_jinja_gives():
    source = (
        "{% macro wrap(a, b='-') %}{{ b }}{{ caller(a) }}{{ varargs }}"
        "{% endmacro %}{% call(x) wrap(1, '+', 3) %}{{ x }}{% endcall %}"
        "{% set text %} a b {% endset %}{% filter upper %}{{ text.split() | join('_') }}{% endfilter %}"
        "{% for a, b in {'k': 2 ** 3, 'j': 7 % 4} | dictsort if b > 1 %}"
        "{{ loop.cycle(a, b) }}{{ loop.length }}{% else %}no{% endfor %}"
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
        "{{ '%s:%03d' % ('a', 5) }}{{ '{:>4}{x}'.format(1, x=2) }}"
        "{{ 'a\\nb' | indent(2) }}{{ 1 < 2 < 3 }}{{ 'a' not in 'b' }}"
        "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | map('lower') | first }}"
        "{{ [3, 1, 3] | unique | sort | sum }}{{ dict(a=1, **{'b': 2}) }}"
        "{{ dict.fromkeys('ab') }}{{ 2.567 | round(1) }}{{ missing }}"
        "{% set comma = joiner() %}{{ comma() }}{{ comma() }}"
        "{{ cycler(1, 2).next() }}{{ [1, 2, 3] | batch(2) | list }}{{ 4 is even }}"
    )
    assert render(source, HELLO) == ImmutableSandboxedEnvironment().from_string(source).render(messages=HELLO)
