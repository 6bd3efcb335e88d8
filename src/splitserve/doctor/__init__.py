"""The checks of `splitserve doctor`. `checkup.py` lists them, and `runner.py` runs them."""
