"""What a page can ask of the server. Each request says all that it is about, and may safely be sent twice."""

from abc import abstractmethod
from collections.abc import Generator
from typing import Any, Self

from pydantic import BaseModel

from .workspace import Workspace

Reply = dict[str, Any]


class Action(BaseModel):
    _user: str | None = None

    def by(self, user: str | None) -> Self:
        """The name comes from the login, and never from the page."""
        self._user = user
        return self

    @abstractmethod
    def run(self, workspace: Workspace) -> Reply: ...


class Stream(BaseModel):
    @abstractmethod
    def news(self, workspace: Workspace) -> Generator[Reply, None, None]:
        """Each change as it happens. Closing it stops the work."""
