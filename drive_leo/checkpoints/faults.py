"""Faults of earlier releases that a stored model may have been trained with. Such a model keeps them."""

from pathlib import Path
from typing import Any

from drive_leo.checkpoints.manifest import Manifest, read_manifest
from drive_leo.checkpoints.sources import SourceUnavailableError, read_config, read_tokenizer
from drive_leo.families import BY_NAME
from drive_leo.model.config import DriveLeoConfig
from drive_leo.prompts.chat import ChatFormat
from drive_leo.storage.files import StrPath

FAULTS = {
    "prompt": "its prompts were not tokenised as its base's are (no start token, or stray spaces)",
    "tied": "its output layer was overwritten with the embedding table, and so wrongly tied to it",
}


def _sample(chat: ChatFormat) -> list[int]:
    turns = chat.question("Is it red?") + chat.answer("Yes.") + chat.question("Why?", follows_answer=True)
    return chat.encode(chat.opening("")) + turns


def _wrongly_tied(base: str, config: DriveLeoConfig) -> bool:
    if not (config.language or {})["tie_word_embeddings"] or not BY_NAME[config.family].sees:
        return False
    try:
        return not read_config(base, local_files_only=True).tie_word_embeddings
    except SourceUnavailableError:
        return True  # No published base of the families of that time is tied.


def faults_in(manifest: Manifest, config: DriveLeoConfig, tokenizer: Any) -> tuple[str, ...]:
    """Keys of FAULTS. A manifest that lists none is from before they were known, so its files must tell."""
    if manifest.faults is not None:
        return manifest.faults
    right = ChatFormat(tokenizer, start_token=BY_NAME[config.family].sees)
    found = {
        "prompt": _sample(ChatFormat(tokenizer, pieces_apart=True)) != _sample(right),
        "tied": _wrongly_tied(manifest.spec.base, config),
    }
    return tuple(key for key, present in found.items() if present)


def stored_faults(folder: StrPath) -> tuple[str, ...]:
    """A sentence for each fault that the model or checkpoint in this folder was trained with."""
    manifest = read_manifest(Path(folder))
    if (keys := manifest.faults) is None:
        config = DriveLeoConfig.from_pretrained(folder)
        keys = faults_in(manifest, config, read_tokenizer(str(folder), config))
    return tuple(FAULTS[key] for key in keys)
