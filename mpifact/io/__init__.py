"""Input: parse files and in-memory objects into batches of ids and values, and convert those to a tensor store."""
