"""Another machine, over ssh."""
