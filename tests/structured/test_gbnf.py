"""GBNF, by the texts that a grammar admits."""

import llguidance
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.structured.gbnf import gbnf_rule

from support.scripted import results
from support.servers import CHAT, HELLO, in_thread

NESTED = 'root ::= item\nitem ::= "(" item ")" | fooBar foo-bar  # a comment, with "quotes\n'
NESTED += 'fooBar ::= "a"\nfoo-bar ::= "}"{2}'


def admits(grammar, text):
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: {gbnf_rule(grammar)}", log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        ('root ::= [a-z]+ "a"', "bba", "bb"),
        (r'root ::= "\u00e9\xe9" [\u4e00-\u9fff] "\U0001F600"', "éé中😀", "ee中😀"),
        ("root ::= . .", "\n中", "a"),
        (r"root ::= [a&&~~\-\]/]+", "a&~-]/", "b"),
        (r'root ::= "\x22\x5c#\t" [#"]', '"\\#\t#', '"\\'),
        ('root ::= "a" (\r\n "b" | "c"\r\n){1,2}\r\n', "abc", "abcb"),
        (r'root ::= "\[" [^^] "\]"', "[a]", "[^]"),
        ('root ::= "a" "bc" root | "ab" "d" root | "."', "abcabd.", "ab."),
        ('root ::= (sum "\\n")+\nsum ::= [0-9]+ gap | "(" sum ")"\ngap ::= [ \\n]*', "1\n(2 )\n", "1"),
        ('root ::= "R1/" [R/"] root?', 'R1/RR1/"', "r1/R"),
        (NESTED, "((a}}))", "((a}})"),
    ],
)
def test_it_means_what_it_means_to_llama_cpp(grammar, right, wrong):
    assert (admits(grammar, right), admits(grammar, wrong)) == (True, False)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('x ::= "a"', "Rule 'root' not found"),
        ("root ::= my-rule", "Rule 'my-rule' not found"),
        ('root ::= "a"\nb = "c"', "Expected ::= at line 2$"),
        ("root ::= " + "(" * 5000, "not valid GBNF"),
        ('root ::= "a"\n' * 1001, "more than 1000 rules"),
        ("root ::= [z-a]", "cannot be enforced"),
        (r"root ::= [\uD800]", "is not a character"),
        (r'root ::= "\q"', "unknown escape"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(plain, grammar, cause):
    with pytest.raises(ForerunError, match=cause):
        plain.generate("a", SamplingParams(grammar=grammar))


def test_it_is_exact_under_speculation_and_reaches_every_way_in(target, plain, forerun, tmp_path):
    grammar = 'root ::= item{3}\nitem ::= "the long way " ([0-9]+ | "(" item ")") ";"'
    params, llm = SamplingParams(grammar=grammar, temperature=1, seed=3, max_tokens=400), LLM(target, tree="rows:8")
    [reply] = llm.chat(HELLO, params)
    assert results([reply]) == results(plain.chat(HELLO, params))
    assert (admits(grammar, reply.text), reply.stats.accepted > 20) == (True, True)
    with in_thread(llm) as server:
        for field in ({"grammar": grammar}, {"guided_grammar": grammar}, {"structured_outputs": {"grammar": grammar}}):
            answer = server.ask(CHAT, {"messages": HELLO, "temperature": 1, "seed": 3} | field)
            assert answer.json["choices"][0]["message"]["content"] == reply.text
    (file := tmp_path / "a.gbnf").write_text(grammar, "utf-16")
    assert (
        forerun("generate", target, "hello", "--grammar", file, "--temperature", 1, "--seed", 3)[1] == reply.text + "\n"
    )
