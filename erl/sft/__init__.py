"""Demonstrations to imitate, from a file of chats or an environment's expert."""
