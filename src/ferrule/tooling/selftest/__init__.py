"""Testing a GPU from an installed package: every op against the reference, and a race with the peers."""
