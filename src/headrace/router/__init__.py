"""`headrace route`: one OpenAI address in front of replicas, or of prefill and decode instances."""
