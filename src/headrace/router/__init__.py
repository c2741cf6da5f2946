"""`headrace route`: one OpenAI address in front of prefill and decode instances."""
