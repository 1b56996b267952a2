"""Open each file format and kind of in-memory object as a table or a source of entries."""
