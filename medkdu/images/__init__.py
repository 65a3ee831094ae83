"""Finds, reads, preprocesses and augments images.

Each modality is a package that starts at its `modality.py`. The modules beside them hold what they share.
"""

import pandas as pd

# Where pyarrow is installed, pandas would keep text in Arrow's arrays, which refuse a file name that is not UTF-8.
if pd.get_option("mode.string_storage") == "auto":
    pd.set_option("mode.string_storage", "python")
