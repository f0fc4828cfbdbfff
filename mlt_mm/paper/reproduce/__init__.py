"""Training the rows of the paper's tables: planning the jobs, checking them, and starting them."""
