from collections import defaultdict

PRICES = defaultdict(lambda: defaultdict(lambda: 1e-3))
