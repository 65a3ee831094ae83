"""How long a study will take on this machine, and how much memory and disk. Each stage is tried in small."""
