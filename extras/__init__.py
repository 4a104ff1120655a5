"""What only some runs need. Each module is imported only by a run that asks for it, and any can be deleted."""
