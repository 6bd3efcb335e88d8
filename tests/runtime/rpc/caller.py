"""For tests that play a caller's part by hand."""

from splitserve.protocol import handshake


def response_to(greeting, token):
    sent = []
    caller = handshake.as_caller(token, sent.append, wants_tls=False)
    next(caller)
    caller.send(greeting)
    return sent[0]
