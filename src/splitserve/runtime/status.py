"""A deployment's status, as data and as one line for the log."""

from msgspec.structs import asdict

from splitserve.runtime.supervisor import Supervised
from splitserve.spec.status import InstanceStatus, Load


def instance_status(instance: Supervised, load: Load | None) -> InstanceStatus:
    settings = instance.settings
    fields = asdict(load or Load(kv_blocks_total=settings.num_blocks))
    if instance.state != "ready":
        # Its counters stand, but it holds nothing now.
        fields.update(waiting=0, running=0, swapped=0, leased=0, importing=0)
        fields.update(kv_blocks_in_use=0, waiting_for="")
    return InstanceStatus(
        id=settings.id,
        role=settings.role,
        state=instance.state,
        pids=instance.pids,
        backend=instance.info.backend if instance.info else settings.backend,
        tp=settings.layout.tp,
        pp=settings.layout.pp,
        error=instance.error,
        **fields,
    )


def status_line(now: list[InstanceStatus], before: list[InstanceStatus], elapsed_s: float) -> str:
    """What each instance holds and how fast it goes. If none moves, what each is waiting for."""
    prompt = [
        a.prompt_tokens_computed - b.prompt_tokens_computed
        for a, b in zip(now, before, strict=True)
    ]
    output = [a.tokens_generated - b.tokens_generated for a, b in zip(now, before, strict=True)]
    parts = []
    for each, prompt_tokens, output_tokens in zip(now, prompt, output, strict=True):
        if each.state != "ready":
            parts.append(f"{each.id}: {each.state}")
            continue
        part = (
            f"{each.id}: {each.waiting + each.importing} waiting, {each.running} running, "
            f"{each.leased} on lease, {each.swapped} swapped, "
            f"KV {each.kv_blocks_in_use / each.kv_blocks_total:.1%}"
        )
        if any(prompt) or any(output):
            part += (
                f", {prompt_tokens / elapsed_s:.0f} prompt and "
                f"{output_tokens / elapsed_s:.0f} output tokens/s"
            )
        else:
            idle = "a step to finish" if each.running else "work"
            part += f", waiting for {each.waiting_for or idle}"
        parts.append(part)
    return " | ".join(parts)
