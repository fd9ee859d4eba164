"""What all GPU devices share: rules, kernel templates, the table of launches and the run loop."""
