"""A profile in a few tables."""

from splitserve.cli.output.printing import milliseconds, table
from splitserve.models.spec import ModelSource
from splitserve.planning.costs.profile_file import Profile
from splitserve.protocol.step_shape import decode_shape, prefill_shape

_CONTEXT = 512
_BATCHES = (1, 16, 64)


def summary(profile: Profile, model: ModelSource) -> str:
    subject = profile.subject
    weights = " with ".join(filter(None, (subject.dtype, subject.quantization)))
    kv = f", {subject.kv_quantization} KV" if subject.kv_quantization else ""
    title = f"{subject.name} in {weights}{kv}, {profile.costs(model).label}"
    notes = [f"note: {note}" for note in profile.notes]
    return "\n\n".join([title, _steps(profile), _others(profile), *notes])


def _steps(profile: Profile) -> str:
    shapes = [*(decode_shape(batch, _CONTEXT) for batch in _BATCHES), prefill_shape(_CONTEXT)]
    titles = [f"decode {batch}" for batch in _BATCHES]
    rows = [["TP", "threads", *titles, "prefill", "held out", "median error", "worst"]]
    for curve, error in zip(profile.curves, profile.errors, strict=True):
        times = [milliseconds(curve.seconds(shape)) for shape in shapes]
        shares = [f"{share:.1%}" if error.shapes else "-" for share in (error.median, error.worst)]
        rows.append([str(curve.tp), str(curve.threads), *times, str(error.shapes), *shares])
    return f"A step's milliseconds, at {_CONTEXT} tokens a sequence:\n{table(rows, left=())}"


def _others(profile: Profile) -> str:
    host, hardware, sharing = profile.host, profile.hardware, profile.sharing
    near, far = hardware.within_node, hardware.between_nodes
    rows = [
        ["hand-off", f"{_us(near.latency_s)}, then {near.bytes_per_s / 1e9:,.2f} GB/s"],
        ["between nodes", f"{far.bytes_per_s / 1e9:.1f} GB/s, assumed"],
        ["between steps", f"{_us(host.step_s)}, and {_us(host.chunk_s)} a sequence"],
        [
            "front end",
            f"{_us(host.request_s)} a request, {_us(host.prompt_token_s)} a prompt token, "
            f"{_us(host.output_token_s)} an output token, {_us(host.hop_s)} a hop",
        ],
    ]
    if added := profile.collectives:
        each = f"{_us(added.layer_s)} a layer, and {_us(added.layer_token_s)} for each token in it"
        rows.append(["doubling TP", each])
    if hardware.device == "cpu" and profile.method == "probes":
        if any(curve.threads > 1 for curve in profile.curves):
            rows.append(["a busy neighbour", f"adds {sharing.crowding:.0%} to a step"])
        rows.append(
            ["front end and client", f"take {sharing.theft:.1f} times their time from steps"]
        )
    return table(rows, left=(0, 1))


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.{0 if seconds >= 1e-5 else 1}f} us"
