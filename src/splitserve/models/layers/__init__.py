"""The parts that a model is made of. The core imports them, so they use no numpy or torch."""
