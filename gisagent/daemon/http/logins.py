"""Basic auth against bcrypt hashes, cheap for those who have logged in before."""

import base64
import hmac
import os
import threading
from collections.abc import Mapping

import bcrypt

MAX_WAITING = 8
MAX_REMEMBERED = 256


class Logins:
    def __init__(self, hashes: Mapping[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in hashes.items()}
        self._key = os.urandom(32)
        self._accepted: set[bytes] = set()
        self._waiting = threading.Semaphore(MAX_WAITING)
        self._hashing = threading.Lock()

    def refusal(self, authorization: str | None) -> int | None:
        """The HTTP status that turns this header away, if any."""
        scheme, _, encoded = (authorization or "").partition(" ")
        try:
            pair = base64.b64decode(encoded.strip(), validate=True)
        except ValueError:
            return 401
        if scheme.lower() != "basic":
            return 401
        digest = hmac.digest(self._key, pair, "sha256")
        if digest in self._accepted:
            return None
        # bcrypt is slow on purpose, so wrong passwords get one core and a short queue.
        if not self._waiting.acquire(blocking=False):
            return 429
        try:
            with self._hashing:
                if not self._matches(pair):
                    return 401
                if len(self._accepted) < MAX_REMEMBERED:
                    self._accepted.add(digest)
                return None
        finally:
            self._waiting.release()

    def _matches(self, pair: bytes) -> bool:
        user, _, password = pair.partition(b":")
        # An unknown user costs the same time, so that timing does not reveal user names.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        try:
            # bcrypt reads 72 bytes; its newer releases raise on more.
            return bcrypt.checkpw(password[:72], hashed) and user in self._hashes
        except ValueError:
            return False
