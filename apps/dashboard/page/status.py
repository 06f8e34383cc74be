"""What every page asks every few seconds: how far loading has come, and what others have saved."""

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Key

from ..action import Action, Reply
from ..saving.actions import progress, shown
from ..templates import render
from ..workspace import Workspace


class Status(Action):
    """Asking keeps the page's `upload`. It gets the labels that changed `since` its last time, and `wanted`.

    At a new `epoch` a page draws its panels again, and at a new `read` its lists.
    """

    upload: str | None = None
    since: float | None = None
    wanted: tuple[Key, ...] = ()

    def run(self, workspace: Workspace) -> Reply:
        workspace.uploads.get(self.upload)
        workspace.uploads.discard_unwanted()
        labels, faults = workspace.labels, [workspace.reading.error, workspace.labels.unwritable()]
        faults += [workspace.footage.loading.error] if workspace.footage else []
        try:
            labels.refresh()
        except DriveLeoError as error:
            faults.append(str(error))
        time, reviewed, changed = labels.changes(self.since)
        return {
            "epoch": f"{workspace.media.folder.name} {workspace.settled}",
            "read": [len(workspace.index), len(workspace.review.table.rows)],
            "state": render("page/parts", "state", workspace, self._user),
            "user": self._user,
            "model_error": workspace.assistant.model.error,
            "faults": list(filter(None, faults)),
            "progress": progress(workspace),
            "time": time,
            "labels": [(key, shown(reviewed.get(key))) for key in {*changed, *self.wanted}],
        }
