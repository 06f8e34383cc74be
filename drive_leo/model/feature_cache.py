"""Frozen encoders' features, found by a tile's pixels: on disk for later runs, and in memory for this one."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from drive_leo.errors import DriveLeoError
from drive_leo.inputs import Tiles, as_tiles
from drive_leo.model.encoders import VisionEncoder
from drive_leo.recent import Recent
from drive_leo.storage.files import StrPath, replacing

FEATURE_FORMAT_VERSION = 1


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _name(tile: Tensor) -> str:
    digest = hashlib.sha256(_bytes(tile))
    if tile.shape[1] != tile.shape[2]:
        digest.update(str(tile.shape[1]).encode())
    if len(tile) != 3:
        digest.update(f"{len(tile)} channels".encode())
    return digest.hexdigest()[:32]


def in_run_dtype(features: Any) -> Any:
    """Autocast leaves an encoder's last norm in fp32, which would take twice the room for nothing."""
    if isinstance(features, tuple):
        return tuple(map(in_run_dtype, features))
    device = features.device.type
    return features.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else features


class FeatureStore:
    """Gives what it holds, and computes each of the other tiles once."""

    def _get(self, encoder: VisionEncoder, name: str) -> Tensor | None:
        raise NotImplementedError

    def _put(self, encoder: VisionEncoder, name: str, features: Tensor) -> None:
        raise NotImplementedError

    def _compute(self, encoder: VisionEncoder, tiles: Tiles) -> Sequence[Tensor] | Tensor:
        return encoder(tiles)

    def features(self, encoder: VisionEncoder, tiles: Tiles) -> Tensor | tuple[Tensor, ...]:
        """What `encoder(tiles)` gives."""
        names = [_name(tile) for tile in tiles]
        found = {name: held for name in names if (held := self._get(encoder, name)) is not None}
        if missing := {name: tile for name, tile in zip(names, tiles, strict=True) if name not in found}:
            computed = in_run_dtype(self._compute(encoder, as_tiles(list(missing.values()))))
            for name, features in zip(missing, computed, strict=True):
                # A copy, since a view would keep its whole batch alive.
                found[name] = features.clone()
                self._put(encoder, name, found[name])
        return as_tiles([in_run_dtype(found[name].to(tiles[0].device)) for name in names])


class FeatureCache(FeatureStore):
    """A file a tile and encoder, named by the tile's pixels and the encoder's weights and settings."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).expanduser()
        self._folders: dict[tuple[VisionEncoder, str], Path] = {}

    def folder_of(self, encoder: VisionEncoder) -> Path:
        """It is remembered, so ask before packing takes the encoder's weights out of reach."""
        backbone, device = encoder.backbone, encoder.backbone.device.type
        precision = str(backbone.dtype)
        # Autocast changes what is computed in which dtype, even where the weights have its own.
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if autocast or backbone.dtype != torch.float32:
            precision += f", autocast to {autocast}"
        if (encoder, precision) not in self._folders:
            settings = [asdict(encoder.settings), precision, device]
            # Through JSON, as a saved config has been, so that a run shares its preset's features.
            digest = hashlib.sha256(json.dumps(json.loads(json.dumps(settings)), sort_keys=True).encode())
            for parameter in encoder.parameters():
                digest.update(_bytes(parameter.to(backbone.dtype)))
            folder = self.folder / f"v{FEATURE_FORMAT_VERSION}-{digest.hexdigest()[:24]}"
            self._folders[encoder, precision] = folder
        return self._folders[encoder, precision]

    def _path(self, encoder: VisionEncoder, name: str) -> Path:
        return self.folder_of(encoder) / name[:2] / f"{name}.safetensors"

    def _get(self, encoder: VisionEncoder, name: str) -> Tensor | None:
        path = self._path(encoder, name)
        try:
            return load(path.read_bytes())["features"] if path.exists() else None
        except SafetensorError:
            raise DriveLeoError(f"{path} in the feature cache is damaged; delete it.") from None

    def _put(self, encoder: VisionEncoder, name: str, features: Tensor) -> None:
        with replacing(self._path(encoder, name)) as partial:
            partial.write_bytes(save({"features": features.cpu().contiguous()}))


class RecentFeatures(FeatureStore):
    """The latest tiles' features, in front of the store on disk if there is one."""

    def __init__(self, max_bytes: float, max_count: int, behind: FeatureStore | None) -> None:
        self._held: Recent[tuple[VisionEncoder, str], Tensor] = Recent(max_bytes, max_count)
        self._behind = behind

    def _get(self, encoder: VisionEncoder, name: str) -> Tensor | None:
        return self._held.get((encoder, name))

    def _put(self, encoder: VisionEncoder, name: str, features: Tensor) -> None:
        self._held.put((encoder, name), features)

    def _compute(self, encoder: VisionEncoder, tiles: Tiles) -> Sequence[Tensor] | Tensor:
        return self._behind.features(encoder, tiles) if self._behind else encoder(tiles)
