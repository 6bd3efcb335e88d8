import json
import re

import pytest

from testkit.checkpoints import PROSE

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def test_guidellm_completes_a_run(run_tool, url, tmp_path):
    run_tool(
        *("guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={url}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", "kind=max_requests,count=8"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--output", "kind=json,path=report.json"),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [each["output_tokens"] for each in requests["successful"]] == [16] * 8


def test_lm_eval_gets_the_log_likelihoods_of_transformers(run_tool, url, tiny_llama, tmp_path):
    words = PROSE.split()
    rows = [
        {
            "start": " ".join(words[n : n + 8]),
            "ends": [" ".join(words[n + k : n + k + 3]) for k in (8, 20, 40)],
        }
        for n in range(0, 120, 12)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "harbour",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "ends",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "harbour.yaml").write_text(json.dumps(task))

    def scores(kind, arguments):
        run_tool(
            *("lm_eval", "--model", kind, "--model_args", f"{arguments},add_bos_token=True"),
            *("--tasks", "tasks/harbour.yaml", "--device", "cpu", "--batch_size", "4"),
            *("--log_samples", "--output_path", kind),
        )
        [samples] = (tmp_path / kind).glob("*/samples_harbour_*.jsonl")
        pairs = [
            pair
            for line in samples.read_text().splitlines()
            for pair in json.loads(line)["filtered_resps"]
        ]
        return [float(score) for score, _ in pairs], [greedy for _, greedy in pairs]

    ours = scores("local-completions", f"model={tiny_llama},base_url={url}/v1/completions")
    theirs = scores("hf", f"pretrained={tiny_llama},dtype=float32")
    assert len(set(theirs[0])) == 30
    assert ours == (pytest.approx(theirs[0], abs=1e-3), theirs[1])


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_spec(run_tool, url):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    report = run_tool(
        *("schemathesis", "run", f"{url}/openapi.json", "--no-color", "--warnings", "off"),
        *("--checks", f"{checks},response_schema_conformance", "--phases", "coverage,fuzzing"),
        *("--max-examples", "25", "--seed", "1", "--generation-database", "none"),
        *("--suppress-health-check", "all", "--request-timeout", "60"),
    )
    assert int(re.search(r"(\d+) generated", report)[1]) > 500
