"""Tables as people save them: their files, headers, spellings, numbers and values, and joins of several."""
