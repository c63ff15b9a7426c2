"""A source turns accepted prompts into verified traces. A generator is whatever writes the replies."""
