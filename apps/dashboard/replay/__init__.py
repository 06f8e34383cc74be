"""The Replay tab: the player, uploads and the chat."""
