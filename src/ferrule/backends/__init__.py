"""The devices. Each turns a graph into something that runs."""
