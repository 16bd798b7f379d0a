"""From the files that users have to the rows that a trainer reads."""
