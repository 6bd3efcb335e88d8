"""A tiny model that has Qwen3's four tags as tokens, with small templates and tools to try."""

from testkit.checkpoints import VOCAB_SIZE, make_llama

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINK, END_THINK, CALL, END_CALL = range(VOCAB_SIZE, VOCAB_SIZE + 4)

HERMES_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[tool] {{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
    "{% endif %}"
)
LLAMA_TEMPLATE = (
    "{% for tool in tools or [] %}[tool] {{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant:{% endif %}"
)


def strict_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = {
    "weather": strict_object(city={"enum": ["Zürich", 'a "}" b']}, days={"enum": [1, 2, 3]}),
    "clock": strict_object(),
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMAS["weather"]}},
    {"type": "function", "function": {"name": "clock"}},
]


def make_chat_model(folder):
    """Its closing tags are special tokens and its opening ones are not: real models differ."""
    from transformers import AutoTokenizer

    make_llama(folder, vocab_size=VOCAB_SIZE + len(TAGS), num_hidden_layers=2)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for tag in TAGS:
        tokenizer.add_tokens([tag], special_tokens=tag.startswith("</"))
    tokenizer.chat_template = HERMES_TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)
