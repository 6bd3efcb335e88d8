"""A grammar's masks for drafted tokens, and the drafts that it forces."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models

from splitserve.frontend.structured.compiler import pack_tokenizer_info
from splitserve.protocol.request import Grammar, Sampling
from splitserve.protocol.step import (
    Chunk,
    CompileGrammar,
    ProposalOrder,
    SamplerOutput,
    SamplingMetadata,
)
from splitserve.worker.sampling import grammars
from splitserve.worker.sampling.sampler import Sampler

TOKENS = ["<end>", "a", "b", "x", "1", "2", "x1", "x2", "z"]
_, A, B, X, ONE, _, X_ONE, X_TWO, Z = range(len(TOKENS))
BRANCHES = 'start: "a" X "1" | "b" X "2"\nX: /[xz]+/'


def sampler_for(source, vocab_size=Z + 1):
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(TOKENS)}, []))
    tokenizer.add_special_tokens(TOKENS[:1])
    tokenizer.decoder = decoders.ByteLevel()
    info, sampler = pack_tokenizer_info(tokenizer.to_str(), len(TOKENS), (0,)), Sampler(vocab_size)
    assert sampler.grammars.accept(CompileGrammar(0, Grammar(source, info), []))() is None
    return sampler


def step(sampler, output, drafts, sampled):
    """The tokens that each row's mask allows, and the outputs that are kept."""
    rows = [SamplingMetadata(Sampling(), 1, 1, [], output=output)] * (1 + len(drafts))
    chunk = Chunk(0, 0, [0, *drafts], [], rows, drafts=len(drafts), order=ProposalOrder(8))
    masks = []

    def sample(_, samples):
        masks.extend(each.allowed for each in samples if each.allowed)
        return list(map(SamplerOutput, sampled))

    outputs = sampler.sample(SimpleNamespace(sample=sample), None, [chunk])
    sampler.propose_forced([chunk], outputs)
    allowed = [{n for n in range(len(TOKENS)) if mask[n // 8] >> n % 8 & 1} for mask in masks]
    return allowed, outputs.read()[: chunk.accepted(outputs.read()) + 1]


def test_a_rejected_draft_leaves_nothing_in_later_masks():
    sampler = sampler_for(BRANCHES)
    assert step(sampler, [], [A], [B, X])[0] == [{A, B}, {X, Z, X_ONE}]
    assert step(sampler, [B], [], [X])[0] == [{X, Z, X_TWO}]


@pytest.mark.parametrize(("seconds", "kept"), [(60, [A, X, ONE]), (0, [A])])
def test_drafts_are_kept_only_as_far_as_there_is_time_for_masks(seconds, kept, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_DRAFT_MASKS_S", seconds)
    _, outputs = step(sampler_for(BRANCHES), [], [A, X], [A, X, ONE])
    assert [each.token_id for each in outputs] == kept


@pytest.mark.parametrize(("vocab_size", "forced"), [(Z + 1, [B, Z, A]), (Z, [B])])
def test_a_forced_token_that_the_model_lacks_is_not_drafted(vocab_size, forced):
    _, [output] = step(sampler_for('start: "abza"', vocab_size), [], [], [A])
    assert output.proposal.token_ids == forced
