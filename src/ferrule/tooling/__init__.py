"""What the commands do: find a model, make its inputs, time it and store its results."""
