"""The one vision encoder."""

from forerun.models.vision.tower import VisionTower

__all__ = ["VisionTower"]
