"""llama.cpp's side, through llama-cpp-python's bindings to its C API, which add no server or template.

It is handed drive-leo's own token ids and tiles, so it is not charged for reading or tokenising.
"""

import ctypes
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

_CONTEXT, _BATCH, _SEQUENCES = 1024, 512, 16


def _check(status: int) -> None:
    if status:
        sys.exit(f"error: llama.cpp returned {status}.")


class Llama:
    """Sequence 0 holds the clip, and keeps it from one question to the next."""

    def __init__(self, language: str, vision: str, threads: int, new_tokens: int, clock: str) -> None:
        self.new_tokens, self._clock = new_tokens, getattr(time, clock)
        start = self._clock()
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(language.encode(), llama.llama_model_default_params())
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = _CONTEXT, _BATCH, _SEQUENCES
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = threads
        self.context = llama.llama_init_from_model(model, settings)
        self.memory = llama.llama_get_memory(self.context)
        self.batch = llama.llama_batch_init(_BATCH, 0, 1)
        settings = mtmd.mtmd_context_params_default()
        settings.n_threads = threads
        self.vision = mtmd.mtmd_init_from_file(vision.encode(), model, settings)
        self._loading = self._clock() - start

    def totals(self) -> dict[str, float]:
        return {"loading": self._loading, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}

    def build(self) -> dict[str, str]:
        return {"llama-cpp-python": llama.__version__, "features": llama.llama_print_system_info().decode()}

    def _length(self, sequence: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self.memory, sequence)) + 1

    def _read(self, runs: dict[int, list[int]], choose: bool = True) -> list[int]:
        """Append ids to sequences in one pass. With `choose`, gives each one's likeliest next token."""
        batch, row, ends = self.batch, 0, []
        for sequence, ids in runs.items():
            for position, token in enumerate(ids, self._length(sequence)):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = choose
            ends += [row - 1] * choose
        batch.n_tokens = row
        _check(llama.llama_decode(self.context, batch))
        rows = (llama.llama_get_logits_ith(self.context, end) for end in ends)
        return [int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()) for logits in rows]

    def _answer(self, prompts: dict[int, list[int]]) -> list[list[int]]:
        steps = [self._read(prompts)]
        while len(steps) < self.new_tokens:
            steps.append(self._read({key: [token] for key, token in zip(prompts, steps[-1], strict=True)}))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    def _image(self, path: str, side: int) -> Any:
        """A tile's chunk, without the marks and the second copy that llama.cpp would put around it."""
        pixels = Path(path).read_bytes()
        bitmap = mtmd.mtmd_bitmap_init(side, side, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        _check(mtmd.mtmd_tokenize(self.vision, chunks, ctypes.byref(text), bitmaps, 1))
        parts = (mtmd.mtmd_input_chunks_get(chunks, n) for n in range(mtmd.mtmd_input_chunks_size(chunks)))
        return next(p for p in parts if mtmd.mtmd_input_chunk_get_type(p) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)

    def _see(self, image: Any) -> None:
        start, end = self._length(0), ctypes.byref(llama.llama_pos())
        _check(
            mtmd.mtmd_helper_eval_chunk_single(self.vision, self.context, image, start, 0, _BATCH, False, end)
        )

    def conversation(
        self, root: list[list[int] | str], side: int, questions: list[list[int]], follow_up: list[int]
    ) -> dict[str, Any]:
        """`root` is runs of ids, and between them files of a tile's RGB bytes."""
        parts = [part if isinstance(part, list) else self._image(part, side) for part in root]
        llama.llama_memory_clear(self.memory, True)
        marks = [self._clock()]
        for part in parts:
            _ = self._read({0: part}, choose=False) if isinstance(part, list) else self._see(part)
        kept = self._length(0)
        marks.append(self._clock())
        answers = self._answer({0: questions[0]})
        marks.append(self._clock())
        second = self._answer({0: [answers[0][-1], *follow_up]})
        marks.append(self._clock())
        for question in questions[1:]:
            llama.llama_memory_seq_rm(self.memory, 0, kept, -1)
            answers += self._answer({0: question})
        marks.append(self._clock())
        llama.llama_memory_seq_rm(self.memory, 0, kept, -1)
        for sequence in range(1, len(questions)):
            llama.llama_memory_seq_cp(self.memory, 0, sequence, -1, -1)
        self._answer(dict(enumerate(questions)))
        marks.append(self._clock())
        encoding, alone, following, others, together = np.diff(marks).tolist()
        seconds = {
            "clip": encoding + alone + others,
            "clip_in_one_batch": encoding + together,
            "first_answer": encoding + alone,
            "follow_up": following,
        }
        return {"seconds": seconds, "ids": answers + second, "root_tokens": kept}


if __name__ == "__main__":
    side = Llama(**json.loads(sys.argv[1]))
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(side, name)(**arguments)), flush=True)
