"""The nodes of a cluster: one engine on each, and all with the same bits."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
import ray.data
from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # noqa: PLC2701 (Serve limits its replicas on a node with it)
from ray.exceptions import RayTaskError

from forerun import system
from forerun.errors import ForerunError, ModelError, OptionError
from forerun.frontend.args import EngineArgs
from forerun.frontend.config import EngineConfig
from forerun.frontend.identity import model_identity
from forerun.frontend.session import Session, load_session
from forerun.frontend.settings import MAYBE_PATH_KEYS, PATH_KEYS
from forerun.ops import devices
from forerun.sampling import SamplingParams
from forerun.utils.files import is_path, user_path

_NODE_ID = "ray.io/node-id"
# A second batch keeps an engine full while the first one's longest replies end.
_BATCHES_AT_ONCE = 2


class Node(NamedTuple):
    """All that decides the bits of its replies."""

    model: dict[str, str]
    device: str
    max_length: int
    logprobs: str  # a digest of those after a fixed prompt, which tells versions apart

    @staticmethod
    def of(session: Session) -> "Node":
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=5, speculate=False)
        [done] = session.complete(session.requests([list(range(min(8, session.max_length - 1)))], params))
        digest = hashlib.sha256(repr(done.top_logprobs).encode()).hexdigest()
        return Node(model_identity(session), session.target.backend.name, session.max_length, digest)

    def difference(self, other: "Node", common_device: str | None = None) -> str | None:
        if names := sorted({name for name, _ in self.model.items() ^ other.model.items()}):
            return (
                f"the model differs between nodes, in its {' and '.join(names)}; give each the same files or revision"
            )
        if self.device != other.device:
            remedy = f"set device={common_device}" if common_device else "set device to one that all have"
            return f"the nodes would run {self.device} and {other.device}, whose bits differ; {remedy}"
        if self.max_length != other.max_length:
            least, most = sorted((self.max_length, other.max_length))
            return f"the nodes' memory limits a text to {least} or {most} tokens; set max_model_len={least}"
        if self.logprobs != other.logprobs:
            return "the nodes compute different logprobs; install the same version of Forerun on each"
        return None


class Fleet:
    """It checks the nodes that are there now. One that joins later is checked as its engine starts."""

    def __init__(self, arguments: Mapping[str, Any], check: Callable[[Session], object] | None = None) -> None:
        """`arguments` are those of `LLM`. `check` runs on each node, and may raise."""
        EngineConfig(EngineArgs(**arguments))
        self.arguments, self.nodes = with_absolute_paths(arguments), working_nodes()
        plain = self.arguments | {"drafter": "none", "drafter_options": None, "tree": "auto"} | dict.fromkeys(PATH_KEYS)
        survey = ray.remote(num_cpus=0, max_calls=1)(_survey)
        reports = [survey.options(label_selector={_NODE_ID: node}).remote(plain, check) for node in self.nodes]
        found = []
        for address, report in zip(self.nodes.values(), reports, strict=True):
            with own_errors(f"on the node {address}, "):
                found.append(ray.get(report))
        common = next((name for name in found[0][1] if all(name in own for _, own in found)), None)
        self.expected: Node = min((node for node, _ in found), key=lambda node: node.max_length)
        for node, _ in found:
            if difference := self.expected.difference(node, common):
                raise OptionError(difference)

    def load(self) -> Session:
        """On a node."""
        session = load_on_node(self.arguments)
        if difference := self.expected.difference(Node.of(session)):
            raise ModelError(f"on the node {ray.util.get_node_ip_address()}, {difference}")
        return session

    def map_batches(self, dataset: ray.data.Dataset, stage: type, batch_size: int, *arguments: Any) -> ray.data.Dataset:
        """With an actor of the class `stage` on each node. It is made with this fleet and the arguments."""
        # The pool must be able to shrink. A lost node's batches run once another node has given up its place.
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=len(self.nodes),
            initial_size=len(self.nodes),
            max_tasks_in_flight_per_actor=_BATCHES_AT_ONCE,
            max_concurrent_calls_per_actor=_BATCHES_AT_ONCE,
            enable_true_multi_threading=True,
        )
        return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
            stage,
            batch_size=batch_size,
            batch_format="pyarrow",
            compute=pool,
            fn_constructor_args=(self, *arguments),
            resources={f"{IMPLICIT_RESOURCE_PREFIX}forerun": 1},  # every node has 1 of any such resource
            **engine_placement(),
        )


def working_nodes() -> dict[str, str]:
    """The address of each, by its id. A head that has no CPUs is meant to do no work."""
    nodes = {
        one["NodeID"]: one["NodeManagerAddress"] for one in ray.nodes() if one["Alive"] and one["Resources"].get("CPU")
    }
    if not nodes:
        raise OptionError("the Ray cluster has no node with CPUs; start one")
    return nodes


def engine_placement() -> dict[str, Any]:
    """An engine reserves no CPU. If it reserved its node's, the tasks that read and write its rows could never run."""
    idle = [one["NodeID"] for one in ray.nodes() if one["Alive"] and not one["Resources"].get("CPU")]
    return {"num_cpus": 0} | ({"label_selector": {_NODE_ID: f"!in({','.join(idle)})"}} if idle else {})


def threads_here() -> int:
    """Ray counts a core's hyperthreads, and a node may have been given only some of them."""
    own = ray.get_runtime_context().get_node_id()
    given = next(one["Resources"].get("CPU", 1) for one in ray.nodes() if one["NodeID"] == own)
    return max(min(int(given), system.usable_cores()), 1)


def with_absolute_paths(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A node's process has another working folder."""
    given = {name: str(arguments[name]) for name in (*MAYBE_PATH_KEYS, *PATH_KEYS) if arguments.get(name)}
    paths = {name: text for name, text in given.items() if name in PATH_KEYS or is_path(text) or Path(text).exists()}
    return {**arguments, **{name: str(user_path(text).absolute()) for name, text in paths.items()}}


def load_on_node(arguments: Mapping[str, Any]) -> Session:
    return load_session(EngineArgs(**{**arguments, "threads": arguments.get("threads") or threads_here()}))


def _survey(arguments: Mapping[str, Any], check: Callable[[Session], object] | None) -> tuple[Node, list[str]]:
    logging.getLogger("forerun").setLevel(logging.WARNING)  # the engine will say it all again
    session = load_on_node(arguments)
    if check:
        check(session)
    return Node.of(session), [name for name in devices() if name.startswith("cpu:")]


@contextmanager
def own_errors(place: str = "") -> Iterator[None]:
    """Ray wraps an error in a traceback. One that a user can fix is given as it was raised."""
    try:
        yield
    except RayTaskError as error:
        if not isinstance(error.cause, ForerunError):
            raise
        raise ForerunError(f"{place}{error.cause}") from None
