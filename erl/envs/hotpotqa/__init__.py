"""HotpotQA: search a corpus, then answer."""
