"""A mixer is the part of a layer in which a token learns of the tokens before it."""

from collections.abc import Callable

from forerun.loader.spec import LayerSpec, MixerName
from forerun.models.mixers.attention import Attention
from forerun.models.mixers.base import Mixer
from forerun.models.mixers.gated_delta_net import GatedDeltaNet
from forerun.models.mixers.latent_attention import LatentAttention
from forerun.models.mixers.short_conv import ShortConv
from forerun.models.weight_loader import WeightLoader

__all__ = ["MIXERS", "Attention", "Mixer"]

# Each is given a loader under the layer's name, the layer's spec, and the width of its input.
MIXERS: dict[MixerName, Callable[[WeightLoader, LayerSpec, int], Mixer]] = {
    "attention": Attention,
    "latent_attention": LatentAttention,
    "gated_delta_net": GatedDeltaNet,
    "short_conv": ShortConv,
}
