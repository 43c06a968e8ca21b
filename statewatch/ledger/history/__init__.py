"""What agents did, or tried to do, to some records."""
