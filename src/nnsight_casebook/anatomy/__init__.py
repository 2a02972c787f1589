"""What a model is made of, found by one probe run and checked by its behaviour."""
