from functools import partial

from tqdm import tqdm

# A bar for work that turns out to take a while. It shows only on a terminal.
waiting = partial(tqdm, delay=1, leave=False, disable=None)
