"""OpenAI's Responses API, as a translation to a chat and back. Nothing is stored."""
