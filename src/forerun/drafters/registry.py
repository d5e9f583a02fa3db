"""The built-in drafting methods. A line here makes a method's name and options work everywhere."""

from forerun.drafters.block import drafter as block
from forerun.drafters.heads import eagle, medusa, mtp
from forerun.drafters.lookup import automaton, grammar, prediction, recycle, suffix
from forerun.drafters.method import Method, WeightOptions
from forerun.drafters.model import build as model
from forerun.drafters.selfdraft import jacobi, layerskip, lookahead

_A_HEAD = "an id or a folder, as {}:ID; `forerun train` makes one"
_A_MODEL = "an id or a folder, as in model:HuggingFaceTB/SmolLM2-135M-Instruct"

METHODS = {
    "automaton": Method(automaton.build, automaton.AutomatonOptions),
    "dflash": Method(block.build, WeightOptions, takes_argument=True, needs=_A_HEAD.format("dflash")),
    "eagle": Method(eagle.build, eagle.EagleOptions, takes_argument=True, needs=_A_HEAD.format("eagle")),
    "grammar": Method(grammar.build),
    "jacobi": Method(jacobi.build, jacobi.JacobiOptions),
    "layerskip": Method(layerskip.build, takes_argument=True),
    "lookahead": Method(lookahead.build, lookahead.LookaheadOptions),
    "medusa": Method(medusa.build, WeightOptions, takes_argument=True, needs=_A_HEAD.format("medusa")),
    "model": Method(model.build, model.ModelOptions, takes_argument=True, needs=_A_MODEL),
    "mtp": Method(mtp.build, mtp.MtpOptions, takes_argument=True),
    "prediction": Method(prediction.build),
    "recycle": Method(recycle.build, recycle.RecycleOptions),
    "suffix": Method(suffix.build, suffix.SuffixOptions),
}
