"""What the customer and the agent said, read from the forms in which agents already have it."""
