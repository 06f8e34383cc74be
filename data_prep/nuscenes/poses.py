"""The car's track through each nuScenes drive, from the poses that its front camera's images have."""

from typing import Any

import numpy as np

from ..telemetry.track import Series, Track

_CAMERA = "CAM_FRONT"


def _taken_at(tables: Any, image: dict[str, Any]) -> float:
    stamp = image.get("timestamp") or tables.get("sample", image["sample_token"])["timestamp"]
    return float(stamp) / 1e6


def time_of(tables: Any, sample: dict[str, Any]) -> float:
    """A sample's time on its drive's track."""
    return _taken_at(tables, tables.get("sample_data", sample["data"][_CAMERA]))


def drive_tracks(tables: Any) -> dict[str, Track]:
    """By the scene's token. The images between key frames count too, and need not be on disk."""
    channels = {sensor["token"]: sensor["channel"] for sensor in tables.sensor}
    fronts = {one["token"] for one in tables.calibrated_sensor if channels[one["sensor_token"]] == _CAMERA}
    images = [image for image in tables.sample_data if image["calibrated_sensor_token"] in fronts]
    wanted = {image["ego_pose_token"] for image in images}
    poses = {pose["token"]: pose for pose in tables.ego_pose if pose["token"] in wanted}
    drives: dict[str, dict[float, list[float]]] = {}
    for image in images:
        if pose := poses.get(image["ego_pose_token"]):
            samples = drives.setdefault(tables.get("sample", image["sample_token"])["scene_token"], {})
            samples[_taken_at(tables, image)] = [*pose["translation"][:2], *pose["rotation"]]
    tracks = {}
    for drive, samples in drives.items():
        times = np.array(sorted(samples))
        east, north, w, x, y, z = np.array([samples[time] for time in times], float).T
        yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        tracks[drive] = Track(Series(times, east + 1j * north), Series(times, yaw))
    return tracks
