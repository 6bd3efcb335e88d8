"""One `LLM` with tensor parallelism, shared by the threads of a Flask app.

pip install flask
python examples/flask_app.py [MODEL]    # PORT chooses a port other than 5000
curl localhost:5000/complete -H 'Content-Type: application/json' -d '{"prompt": "Once upon a"}'
"""

import os
import sys

from flask import Flask, request

from splitserve import LLM, InvalidRequestError, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, tensor_parallel_size=2)
app = Flask(__name__)


@app.post("/complete")
def complete():
    # Requests on different threads share the engine's batches, and need no lock.
    [result] = llm.generate([request.json], SamplingParams(temperature=0, max_tokens=16))
    return {"text": result.outputs[0].text}


@app.errorhandler(InvalidRequestError)
def refuse(error):
    return {"error": str(error)}, 400


# The reloader would run this file again, and start a second set of workers.
app.run(port=int(os.environ.get("PORT", "5000")), threaded=True, use_reloader=False)
