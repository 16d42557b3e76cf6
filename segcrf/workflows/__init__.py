"""What each command or Python call does."""
