"""What all ops share: the primitive factory, routing, argument parsing and the extension."""
