"""The engine's earlier name."""

from drive_leo.inference.scene_engine import SceneEngine

ScenePredictor = SceneEngine
