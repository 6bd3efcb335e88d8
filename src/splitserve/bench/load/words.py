"""Text prompts, for a server that takes no token ids."""

from splitserve.bench.workloads.prompts import prompt_token_ids
from splitserve.bench.workloads.requests import WorkloadRequest

# After a space, each is one token in most vocabularies.
_WORDS = """
able after again air all also and any area back bad bank base bed best big bill black blue board
body book box boy call can car care case city class clear close cold come cost cut dark day deep
door down each early east end even eye face fact fall far fast field find fire first food form
free friend full game get girl give good great green ground group half hand hard head help high
hold home hot house idea job just keep kind land large last late law lead left level life light
line list long look love low main make man mind money month move music name near need new next
night north note old open page paper part place plan play point power read real red rest right
river road room run school sea set short show side small sound south space start state story
table team test time top town tree turn use view voice wall water way week west white word work
"""
WORDS = tuple(_WORDS.split())


def prompt_text(request: WorkloadRequest, seed: int) -> str:
    """A word for each of the request's tokens, so prefixes are shared as with ids."""
    return " ".join(map(WORDS.__getitem__, prompt_token_ids(request, seed, range(len(WORDS)))))
