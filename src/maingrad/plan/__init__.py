"""What is where, and what happens when: pure functions, with no process group."""
