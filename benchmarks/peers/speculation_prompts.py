"""What the speculation benchmark asks. Each has a short answer, so that the model ends it."""

_CODE = (
    """def summarise(orders, tax_rate):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + amount
    return {name: round(value * (1 + tax_rate), 2) for name, value in totals.items()}""",
    """function debounce(callback, delay) {
  let timer = null;
  return function (...args) {
    if (timer !== null) {
      clearTimeout(timer);
    }
    timer = setTimeout(() => {
      timer = null;
      callback.apply(this, args);
    }, delay);
  };
}""",
    """def read_settings(path):
    settings = {}
    with open(path) as file:
        for number, line in enumerate(file, 1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, sign, value = line.partition("=")
            if not sign:
                raise ValueError(f"line {number} has no equals sign")
            settings[key.strip()] = value.strip()
    return settings""",
    """int find_slot(const struct table *table, const char *key) {
    size_t index = hash_string(key) % table->capacity;
    while (table->entries[index].key != NULL) {
        if (strcmp(table->entries[index].key, key) == 0) {
            return (int)index;
        }
        index = (index + 1) % table->capacity;
    }
    return -1;
}""",
)
_CHANGES = (
    "Rename `tax_rate` to `vat`",
    "Rename the function to `postpone`",
    "Raise SyntaxError in place of ValueError",
    "Return -2 in place of -1",
)
EDITS = tuple(
    f"{change} in this code. Reply with the whole function and nothing else.\n\n```\n{code}\n```"
    for change, code in zip(_CHANGES, _CODE, strict=True)
)
CHATS = (
    "Why is the sky blue? Answer in a short paragraph.",
    "What should I keep in mind before adopting a dog? Answer in a short paragraph.",
    "How does a vaccine work? Answer in a short paragraph.",
    "What is the difference between weather and climate? Answer in a short paragraph.",
    "Write a short note to thank a neighbour for watering my plants.",
    "Why do prices rise when there is inflation? Answer in a short paragraph.",
    "How can I sleep better? Answer in a short paragraph.",
    "What made the printing press important? Answer in a short paragraph.",
)
UNREPEATING = tuple(
    f"Describe {thing} in two sentences."
    for thing in ("a harbour at dawn", "an old library", "a desert storm", "a night market")
)
_TOPICS = "tides bread chess volcanoes bees trains glass coffee maps silk owls rain jazz salt kites"
LOAD = tuple(f"Tell me one fact about {topic}." for topic in (*_TOPICS.split(), "paper"))
