"""The checks of `splitserve doctor`. `checklist.py` lists them, and `runner.py` runs them."""
