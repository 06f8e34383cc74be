"""Frozen encoders' features on disk, so that later epochs and runs skip the encoders."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath, replacing
from drive_leo.model.encoders import VisionEncoder

FEATURE_FORMAT_VERSION = 1


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class FeatureCache:
    """A file a tile and encoder, named by the tile's pixels and the encoder's weights and settings."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).expanduser()
        self._folders: dict[VisionEncoder, Path] = {}

    def _folder_of(self, encoder: VisionEncoder) -> Path:
        if encoder not in self._folders:
            backbone = encoder.backbone
            settings = [asdict(encoder.settings), str(backbone.dtype), backbone.device.type]
            # Through JSON, as a saved config has been, so that a run shares its preset's features.
            digest = hashlib.sha256(json.dumps(json.loads(json.dumps(settings)), sort_keys=True).encode())
            for parameter in encoder.parameters():
                digest.update(_bytes(parameter))
            self._folders[encoder] = self.folder / f"v{FEATURE_FORMAT_VERSION}-{digest.hexdigest()[:24]}"
        return self._folders[encoder]

    def features(self, encoder: VisionEncoder, tiles: Tensor) -> Tensor:
        names = [hashlib.sha256(_bytes(tile)).hexdigest()[:32] for tile in tiles]
        paths = [self._folder_of(encoder) / name[:2] / f"{name}.safetensors" for name in names]
        missing = {path: index for index, path in enumerate(paths) if not path.exists()}
        found = {path: _read(path).to(tiles.device) for path in paths if path not in missing}
        if missing:
            for path, features in zip(missing, encoder(tiles[list(missing.values())]), strict=True):
                found[path] = features
                with replacing(path) as partial:
                    partial.write_bytes(save({"features": features.cpu().clone()}))
        return torch.stack([found[path] for path in paths])


def _read(path: Path) -> Tensor:
    try:
        return load(path.read_bytes())["features"]
    except SafetensorError:
        raise DriveLeoError(f"{path} in the feature cache is damaged; delete it.") from None
