"""Synthetic driving clips in LingoQA's layout, so that trying drive-leo needs no licence."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from drive_leo.progress import track
from drive_leo.storage.files import StrPath, replacing

from ..common.results import Prepared, output_folder
from ..lingoqa import prepare_lingoqa
from .drives import CLIP_SECONDS, DRIVES, exchanges
from .street import render_drive

# Each picture's JPEG comment. Raise the number when they change, so that old ones are not reused.
_EDITION = b"drive-leo sample 2"


def prepare_sample(out: StrPath) -> Prepared:
    """Draw the sample into `out` and prepare it there: `result["train"]` and `result["val"]` are paths."""
    folder = output_folder(out)
    tables = {"train": folder / "action/train.parquet", "val": folder / "evaluation/val.parquet"}
    rows: dict[str, list[dict[str, object]]] = {"train": [], "val": []}
    for drive in track(DRIVES, "Rendering the sample", "clip"):
        split = "val" if drive.topics else "train"
        images = [f"images/{split}/{drive.name}/{second}.jpg" for second in range(CLIP_SECONDS + 1)]
        paths = [tables[split].parent / name for name in images]
        if not all(map(_is_current, paths)):
            for path, image in zip(paths, render_drive(drive), strict=True):
                with replacing(path) as partial:
                    image.save(partial, quality=92, subsampling=0, comment=_EDITION)
        asked = {topic: exchange for topic, *exchange in exchanges(drive)}
        for topic in drive.topics or asked:
            question, *answers = asked[topic]
            row = {"question_id": f"{drive.name}-{topic}", "segment_id": drive.name, "images": images}
            references = answers if drive.topics else answers[:1]
            rows[split] += [{**row, "question": question, "answer": answer} for answer in references]
    for split, table in tables.items():
        with replacing(table) as partial:
            pq.write_table(pa.Table.from_pylist(rows[split]), partial)
    return prepare_lingoqa(out, out)


def _is_current(path: Path) -> bool:
    return path.is_file() and _EDITION in path.read_bytes()[:200]
