"""The line with which a command says how it runs a model."""

from forerun.frontend.session import Session
from forerun.sampling import SamplingParams

_NEUTRAL: dict[str, tuple[int, ...]] = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,), "seed": ()}
_NEUTRAL |= {"repetition_penalty": (1,), "presence_penalty": (0,), "frequency_penalty": (0,), "repeat_last_n": (-1,)}
_FOR_SAMPLING = ("top_k", "top_p", "min_p", "seed")


def summary(session: Session, name: str, params: SamplingParams) -> str:
    target, filled = session.target, vars(session.defaults.fill(params))
    weights = target.spec.parameters * target.weight_format.bytes_per_weight
    cache = session.engine.scheduler.cache
    most_kv = cache.pages * cache.stores.page_bytes
    threads = target.backend.threads
    place = "on the GPU" if target.backend.has_own_memory else f"{threads} thread{'s' * (threads > 1)}"
    shown = [key for key, idle in _NEUTRAL.items() if filled[key] not in (None, *idle)]
    if temperature := filled["temperature"]:
        sampling = [f"temperature {temperature:g}"]
    else:
        sampling, shown = ["greedy"], [key for key in shown if key not in _FOR_SAMPLING]
    sampling += [f"{key.replace('_', '-')} {filled[key]}" for key in shown]
    memory = f"{weights / 1e9:.1f} GB of weights and up to {most_kv / 1e9:.1f} GB of KV cache"
    return f"{name}: a context of {session.max_length} tokens, {memory}, {place}, {', '.join(sampling)}"
