"""Run on a Ray cluster: python examples/ray_cluster.py [MODEL]

It joins the cluster that RAY_ADDRESS names or that `ray start` began on this machine. With neither,
it starts a local one, which ends with it. It needs the extra: pip install 'splitserve[ray]'
"""

import sys

from splitserve import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "A lighthouse is"]

with LLM(model, launcher="ray", prefill_tp=2) as llm:
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16))
    status = llm.status()

for instance in status.instances:
    print(f"{instance.id}: TP {instance.tp} x PP {instance.pp}")
print(f"KV moved over {status.handoffs.transport}")
for prompt, result in zip(prompts, results, strict=True):
    print(prompt + result.outputs[0].text)
