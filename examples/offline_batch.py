"""Continue a batch of prompts: `python examples/offline_batch.py [MODEL]`."""

import sys

from splitserve import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "Water boils at", "The three primary colours are"]

with LLM(model) as llm:
    for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16)):
        print(f"{result.prompt!r} -> {result.outputs[0].text!r}")
