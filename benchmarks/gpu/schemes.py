"""A model with dummy weights, in each quantised format that whole steps are timed with."""

from msgspec.structs import replace

from splitserve.models.quantization.rules import summarize
from splitserve.models.spec import ModelSource, Quantization, Scheme

_SCHEMES = {
    "4-bit": Quantization(method="gptq", bits=4, group_size=128),
    "int8": Quantization(method="int8", bits=8),
    "FP8": Scheme(codes="fp8", span=128, height=128),
    "MXFP4": Scheme(codes="mxfp4", span=32),
}


def quantised(source: ModelSource, label: str) -> ModelSource:
    """With any other label, it is in floats."""
    spec = replace(source.spec, quantization=None, block_quantization=None)
    if isinstance(scheme := _SCHEMES.get(label), Scheme):
        uses = ((each, scheme) for each in spec.weights() if _SCHEMES["int8"].covers(each))
        spec = replace(spec, block_quantization=summarize(scheme.codes, uses))
    else:
        spec = replace(spec, quantization=scheme)
    return replace(source, spec=spec)
