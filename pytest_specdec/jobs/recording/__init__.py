"""`specdec record`: a pass-through that keeps a client's requests as a prompt file."""
