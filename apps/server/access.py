"""Who may reach a server of ours: off loopback, only those who have a secret. No heavy library here."""

import ipaddress
import secrets
import socket


def is_loopback(host: str) -> bool:
    """Whether listening on this name or address lets in this machine alone."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in found)


def made_secret(host: str, no_auth: bool) -> str | None:
    """For a server that was given no key or login: a new one to print, or None where it may stay open."""
    return None if no_auth or is_loopback(host) else secrets.token_hex(16)
