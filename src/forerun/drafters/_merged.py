"""`a+b+c`: a drafter made of drafters."""

from dataclasses import replace

from forerun.draft import Budget, Draft, Drafter, Sequence, Step, propose_checked
from forerun.drafters._union import Judges, Union

# A copy is confident if its best few nodes are expected to win this share of their number.
_CONFIDENT_NODES = 8
_CONFIDENT_SHARE = 0.75


class MergedDrafter:
    """Asks the cheap sources first. Those that run a model are asked only if that leaves room for doubt."""

    def __init__(self, sources: dict[str, Drafter], vocabulary: int) -> None:
        self.sources = sources
        self.taps = tuple(dict.fromkeys(tap for source in sources.values() for tap in source.taps))
        self.wants_prompt_logits = bool(self._having("wants_prompt_logits"))
        self._vocabulary = vocabulary
        self._judges = Judges()
        self._unions: dict[Sequence, tuple[Union, int]] = {}  # with the length of the text that each follows
        self._attached: dict[Sequence, list[Drafter]] = {}

    def attach(self, seq: Sequence, cached: int) -> None:
        self._attached[seq] = []
        for source in self.sources.values():
            self._attached[seq].append(source)
            source.attach(seq, cached)

    def release(self, seq: Sequence) -> None:
        self._unions.pop(seq, None)
        for source in self._attached.pop(seq, ()):
            source.release(seq)

    def forget(self) -> None:
        for name in self._having("forget"):
            self.sources[name].forget()  # type: ignore[attr-defined]

    def observe(self, step: Step) -> None:
        for source in self.sources.values():
            source.observe(step)
        for advance in step.advances:
            if advance.seq in self._unions:
                union, start = self._unions.pop(advance.seq)
                union.learn(advance.seq.tokens[start:])

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        overriding, costly = self._having("overrides"), self._having("runs_model")
        cheap = [name for name in self.sources if name not in overriding + costly]
        drafts: dict[Sequence, dict[str, Draft]] = {seq: {} for seq in seqs}
        asking = dict(zip(seqs, budgets, strict=True))

        self._ask(overriding, asking, drafts)
        asking = {seq: budget for seq, budget in asking.items() if not drafts[seq]}
        self._ask(cheap, asking, drafts)
        merged = {seq: self._merge(seq, drafts[seq]) for seq in seqs}
        if costly:
            asking = {seq: replace(budget, hint=merged[seq].within(budget)) for seq, budget in asking.items()}
            asking = {seq: budget for seq, budget in asking.items() if not _is_confident(budget)}
            self._ask(costly, asking, drafts)
            merged |= {seq: self._merge(seq, drafts[seq]) for seq in asking}
        return list(merged.values())

    def _having(self, attribute: str) -> list[str]:
        return [name for name, source in self.sources.items() if getattr(source, attribute, False)]

    def _ask(self, names: list[str], asking: dict[Sequence, Budget], drafts: dict[Sequence, dict[str, Draft]]) -> None:
        for name in names if asking else ():
            proposed = propose_checked(self.sources[name], list(asking), list(asking.values()), self._vocabulary)
            for seq, draft in zip(asking, proposed, strict=True):
                if draft:
                    drafts[seq][name] = draft

    def _merge(self, seq: Sequence, drafts: dict[str, Draft]) -> Draft:
        if not drafts:
            return Draft()
        if len(self.sources) <= 2 and not seq.prediction:  # one drafter, and nothing to weigh it against
            [(name, draft)] = drafts.items()
            return replace(draft, sources=draft.sources or [name] * len(draft))
        union = Union(drafts, self._judges)
        self._unions[seq] = union, len(seq.tokens)
        return union.draft


def _is_confident(budget: Budget) -> bool:
    nodes = min(_CONFIDENT_NODES, budget.rows - 1, budget.depth)
    return sum(budget.hint.scores[:nodes]) >= _CONFIDENT_SHARE * nodes
