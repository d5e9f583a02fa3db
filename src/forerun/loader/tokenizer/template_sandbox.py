"""Jinja's sandbox, with everything that a template does charged to the `Work` of its rendering."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from forerun.loader.tokenizer.template_loops import Search, search_of, stop_when_idle
from forerun.loader.tokenizer.template_work import COPIED_PER_STEP, SMALL, TemplateLimitError, Work, listed

_MOST_CHARACTERS, _MOST_TOKENS = 1_000_000, 100_000  # of a template's source
_CALL_STEPS = 64
_LEAST_CHARGE = 48  # a branch with fewer steps is charged along with what contains it
_MAKE_VALUES = (nodes.Call, nodes.Filter, nodes.Test, nodes.BinExpr, nodes.Dict, nodes.List, nodes.Tuple, nodes.Macro)

# These cost the same whatever they are given.
_CONSTANT_FILTERS = {"count", "d", "default", "first", "items", "last", "length"}
_CONSTANT_TESTS = {"defined", "undefined", "none", "true", "false", "boolean", "integer", "float", "number", "string"}
_CONSTANT_TESTS |= {"mapping", "sequence", "iterable", "callable", "sameas"}
_CONSTANT_METHODS = {"items", "keys", "values"}
_QUICK = {"lower", "safe", "string", "trim", "upper"}  # on a short string
_SCALARS = {int, bool, float, type(None), Undefined}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = {"first", "index", "index0", "last", "nextitem", "previtem"}
_STRING_METHODS = {"endswith", "lower", "lstrip", "replace", "rstrip", "split", "startswith", "strip", "upper"}

_work: ContextVar[Work] = ContextVar("work")
_searches: ContextVar[dict[int, Search]] = ContextVar("searches")  # by the number of the loop


def render_bounded(template: Template, variables: Mapping[str, Any]) -> str:
    work, searches = _work.set(Work(variables)), _searches.set({})
    try:
        text = template.render(variables)
        _work.get().check_output(len(text))
        return text
    finally:
        _work.reset(work)
        _searches.reset(searches)


class _PublicNamespace(Namespace):
    """An attribute such as `__html__` would be called from outside the sandbox."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in (dict(*pairs, **named) if pairs else named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # its values have not been measured


def _make_dict(*pairs: Any, **named: Any) -> dict[Any, Any]:
    """In place of the class, whose methods could change any dict."""
    return dict(*pairs, **named)


vars(_make_dict)["fromkeys"] = dict.fromkeys


class _Generator(CodeGenerator):
    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:  # noqa: N802
        """A template cannot name the environment, so such a call is one that `_Charges` put in."""
        if not isinstance(node.node, nodes.EnvironmentAttribute):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write(f"environment.{node.node.name}(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Any], functions: Mapping[str, Any], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # or constants would be worked out with nothing counted
        self.filters = {
            name: one if name in _CONSTANT_FILTERS else _charged(name, one)
            for name, one in {**self.filters, **filters}.items()
        }
        self.tests = {name: one if name in _CONSTANT_TESTS else _charged(name, one) for name, one in self.tests.items()}
        del self.globals["lipsum"]
        self.globals.update(functions, dict=_make_dict, namespace=_PublicNamespace)
        self._names = {id(function): name for name, function in self.globals.items()}

    def compile_bounded(self, source: str) -> Template:
        if len(source) > _MOST_CHARACTERS or any(itertools.islice(self.lex(source), _MOST_TOKENS, None)):
            raise TemplateLimitError("is too long")
        try:
            tree = _Charges().visit(self.parse(source))
            return self.from_string(tree.set_environment(self))
        except (RecursionError, SyntaxError, MemoryError):  # Python's own compiler raises the last two
            raise TemplateLimitError("is nested too deeply") from None

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The usual cases skip the sandbox's checks, which take most of a rendering's time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is str and attribute in _STRING_METHODS) or (kind is LoopContext and attribute in _LOOP_ATTRIBUTES):
            return getattr(obj, attribute)
        if kind is _PublicNamespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        _work.get().spend(_CALL_STEPS)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is not int and (type(argument) is not str or len(argument) > SMALL):
            self.compared(argument)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
                return self.undefined(obj=obj, name=argument)
        _work.get().spend(_CALL_STEPS)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        work = _work.get()
        work.spend(_CALL_STEPS + 4 * (len(args) + len(named)))
        named.pop("_loop_vars", None)  # only for functions that are passed the context, and there is none
        named.pop("_block_vars", None)
        if type(function) is Macro:
            return function(context.eval_ctx, *args, **named)
        if function is _PublicNamespace and not args:
            return function(**named)
        if isinstance(function, Undefined):
            return function()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        owner, name = (
            getattr(method, "__self__", None),
            self._names.get(id(function)) or getattr(method, "__name__", ""),
        )
        if type(owner) is dict and (name in _CONSTANT_METHODS or name == "get"):
            self.compared(args[0] if args else "")
            return function(*args, **named)
        if not name or (name == "dict" and not args):  # a recursive loop or a block has no name
            return work.made(context.call(function, *args, **named))
        args, named = tuple(map(listed, args)), {key: listed(value) for key, value in named.items()}
        operands = args if owner is None else (owner, *args)
        return work.run(name, lambda: context.call(function, *args, **named), operands, named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            result = left + right
            return result if type(result) is str and len(result) < SMALL // 4 else _work.get().made(result)
        work, function = _work.get(), self.binop_table[operator]
        if isinstance(left, int | float) and isinstance(right, int | float):
            if operator == "**" and isinstance(left, int) and isinstance(right, int):
                work.check_bits((left.bit_length() - 1) * right)
            return work.made(function(left, right))
        if operator == "*":
            items, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(times, int) and isinstance(items, str | bytes | list | tuple):
                work.reserve(len(items) * times * (4 if isinstance(items, str) else 8))
            return work.made(function(left, right))
        left, right = listed(left), listed(right)
        return work.run(operator, lambda: function(left, right), (left, right), {})

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        pieces, work = list(pieces), _work.get()
        if (length := sum(map(len, pieces))) < SMALL // 4:
            return "".join(pieces)
        work.reserve(length)
        return work.made("".join(pieces))

    # `_Charges` puts in the calls of the methods below.

    def spend(self, steps: int) -> None:
        work = _work.get()
        work.steps_left -= steps
        if work.steps_left < 0:
            work.spend(0)

    def got(self, context: Context, owner: Any, key: Any, *default: Any) -> Any:
        """`owner.get(key)`, the commonest of calls."""
        if type(owner) is dict and type(key) is str and len(key) < SMALL:
            return owner.get(key, *default)
        return self.call(context, self.getattr(owner, "get"), key, *default)

    def made(self, value: Any) -> Any:
        return _work.get().made(value)

    def shown(self, value: Any) -> str:
        if type(value) is str:
            return value
        work = _work.get()
        work.spend(work.size(value))
        return work.made(str(value))

    def joined(self, *values: Any) -> str:
        return self.concat(map(self.shown, values))

    def compared(self, value: Any) -> Any:
        """Or hashed."""
        if len(value) > SMALL if type(value) is str else type(value) not in _SCALARS:
            work = _work.get()
            work.spend(work.size(value) // COPIED_PER_STEP)
        return value

    def contains(self, item: Any, whole: Any) -> bool:
        if type(whole) is dict:
            return self.compared(item) in whole
        work, whole = _work.get(), listed(whole)
        if isinstance(whole, str | bytes):
            work.spend(len(whole) // 32)
        elif hasattr(type(whole), "__len__"):
            work.spend(len(whole) * (1 + work.size(item) // (COPIED_PER_STEP if isinstance(item, str) else 8)))
        return item in whole

    def searched(self, loop: int, items: Any, start: Any) -> Iterable[Any]:
        """Messages are dictionaries, which a template cannot change between two searches."""
        searches = _searches.get()
        if type(items) is not list or type(start) is not int or start < 0:
            return self.made(items[start:])  # type: ignore[no-any-return]
        if loop not in searches or searches[loop].items is not items:
            self.spend(len(items))
            if not all(type(item) is dict for item in items):
                return self.made(items[start:])  # type: ignore[no-any-return]
            searches[loop] = Search(items)
        return searches[loop].starting_at(start)


def _charged(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes it the context or the environment first

    @functools.wraps(function)
    def charged(*args: Any, **named: Any) -> Any:
        if len(args) == 1 and not named and type(args[0]) is str and len(args[0]) < SMALL and name in _QUICK:
            _work.get().spend(8)
            return function(args[0])
        work, operands = _work.get(), [*map(listed, args[skipped:])]
        work.spend(_CALL_STEPS)
        named = {key: listed(value) for key, value in named.items()}
        return work.run(name, lambda: function(*args[:skipped], *operands, **named), operands, named)

    return charged


def _own(method: str, *arguments: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.EnvironmentAttribute(method), list(arguments), [], None, None)


class _Charges(NodeTransformer):
    """Makes each block of a template pay for its nodes as it is entered, and each operation for its operands."""

    def __init__(self) -> None:
        self._steps = 0  # of the block that is being visited
        self._nodes = 0  # so far

    def generic_visit(self, node: nodes.Node, *args: Any, **named: Any) -> Any:
        self._nodes += 1
        self._steps += 16 if isinstance(node, _MAKE_VALUES) and not isinstance(node, nodes.And | nodes.Or) else 2
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            self._steps += len(node.value) // 32
        if isinstance(node, nodes.EvalContextModifier):
            raise TemplateLimitError("uses autoescape")
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _own("compared", node.dyn_args)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_kwargs:
            node.dyn_kwargs = _own("compared", node.dyn_kwargs)
        return super().generic_visit(node)

    def _block(self, body: list[nodes.Node], *others: nodes.Node, is_repeated: bool = True) -> list[nodes.Node]:
        """`others` run once for each run of the body, and are already visited."""
        outer, first, self._steps = self._steps, self._nodes, 0
        body = [self.visit(node) for node in body]
        # Jinja also resets the block's variables, whichever branches it takes.
        steps = self._steps + (8 + (self._nodes - first) // 16) * is_repeated
        steps += sum(16 * (1 + len(list(other.find_all(nodes.Node)))) for other in others)
        if not is_repeated and steps < _LEAST_CHARGE:
            self._steps += outer
            return body
        self._steps = outer
        return [nodes.ExprStmt(_own("spend", nodes.Const(steps))), *body]

    def _callable(self, node: nodes.Macro | nodes.CallBlock | nodes.Block) -> nodes.Node:
        body, node.body = node.body, []
        self.generic_visit(node)
        node.body = self._block(body, *node.iter_child_nodes())
        return node

    visit_Macro = visit_CallBlock = visit_Block = _callable  # noqa: N815

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802
        if search := search_of(node):
            node.iter = _own("searched", nodes.Const(self._nodes), *search)
            vars(node.body[0])["body"].append(nodes.Break())
        else:
            stop_when_idle(node)
        body, otherwise, node.body, node.else_ = node.body, node.else_, [], []
        self.generic_visit(node)
        node.body = self._block(body, *([node.target] if isinstance(node.target, nodes.Tuple) else []))
        node.else_ = otherwise and self._block(otherwise)
        if test := node.test:  # it runs for the items that it rejects too
            node.test = nodes.Or(vars(self._block([], test)[0])["node"], test)
        return node

    def visit_If(self, node: nodes.If) -> nodes.Node:  # noqa: N802
        body, otherwise, node.body, node.else_ = node.body, node.else_, [], []
        self.generic_visit(node)
        node.body, node.else_ = self._block(body, is_repeated=False), self._block(otherwise, is_repeated=False)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.nodes = [
            one if isinstance(one, nodes.TemplateData | nodes.Const) else _own("shown", one) for one in node.nodes
        ]
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        is_plain = node.args and not (node.kwargs or node.dyn_args or node.dyn_kwargs)
        if is_plain and isinstance(node.node, nodes.Getattr) and node.node.attr == "get":
            return _own("got", nodes.ContextReference(), node.node.node, *node.args)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # noqa: N802
        self._steps += 32
        return _own("joined", *self.generic_visit(node).nodes)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:  # noqa: N802
        self._steps += 16
        self.generic_visit(node)
        return _own("made", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.key = node.key if isinstance(node.key, nodes.Const) else _own("compared", node.key)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        first, *others = node.ops
        if first.op in ("in", "notin") and not others:
            found = _own("contains", node.expr, first.expr)
            return found if first.op == "in" else nodes.Not(found)
        if any(operand.op in ("in", "notin") for operand in node.ops):
            raise TemplateLimitError("chains `in` with another comparison")
        # A comparison costs no more than either of its sides.
        if others or not (isinstance(node.expr, nodes.Const) or isinstance(first.expr, nodes.Const)):
            for holder in (node, *node.ops[:-1]):
                vars(holder)["expr"] = _own("compared", vars(holder)["expr"])
        return node
