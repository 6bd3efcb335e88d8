"""What transformers says, so that no system is timed on a model that it loaded wrongly.

It runs in a process of its own, which keeps torch out of the load generator's.
"""

import subprocess
import sys
from pathlib import Path

import msgspec

from splitserve.models.spec import ModelSource

# Copying needs positions, so a wrong rotary layout fails; and the answer is never a near tie.
_SENTENCE = "Seven red kites flew over the old mill, while a baker sold warm bread by the river."
_PROMPT = f"{_SENTENCE}\n{_SENTENCE}\n{_SENTENCE}\nSeven red"
_TOKENS = 16


class Expected(msgspec.Struct, frozen=True):
    prompt: list[int]
    tokens: int
    text: str


def expected_of(model: ModelSource, folder: Path) -> Expected:
    saved = folder / f"expected-{model.digest}.json"
    if not saved.exists():
        command = [sys.executable, "-m", __name__, model.folder]
        saved.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return msgspec.json.decode(saved.read_bytes(), type=Expected)


def _generate(folder: str) -> Expected:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(_PROMPT, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=_TOKENS, do_sample=False)
    new = output[0, prompt.input_ids.shape[1] :]
    return Expected(prompt.input_ids[0].tolist(), len(new), tokenizer.decode(new))


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_generate(sys.argv[1])))
