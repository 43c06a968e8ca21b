"""A model's second opinion on a run: is the end state what the customer asked for?

It only flags. It reads a run from the ledger, where what is redacted is a hash already, and all
that it can do is to add one entry there.
"""
