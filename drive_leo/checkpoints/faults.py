"""Faults of earlier releases that a stored model may have been trained with. Such a model keeps them."""

from pathlib import Path

from drive_leo.checkpoints.sources import SourceUnavailableError, read_config, read_tokenizer, reading
from drive_leo.families import BY_NAME
from drive_leo.model.config import DriveLeoConfig
from drive_leo.prompts.chat import ChatFormat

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


def found_faults(folder: Path, base: str) -> tuple[str, ...]:
    """Keys of FAULTS, for a folder from before they were known, whose files must tell."""
    with reading(str(folder)):
        config = DriveLeoConfig.from_pretrained(folder)
    tokenizer = read_tokenizer(str(folder), config)
    right = ChatFormat(tokenizer, start_token=BY_NAME[config.family].sees)
    found = {
        "prompt": _sample(ChatFormat(tokenizer, pieces_apart=True)) != _sample(right),
        "tied": _wrongly_tied(base, config),
    }
    return tuple(key for key, present in found.items() if present)
