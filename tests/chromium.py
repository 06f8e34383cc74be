"""Flags that keep Chromium from calling its maker's hosts."""

QUIET = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
)
