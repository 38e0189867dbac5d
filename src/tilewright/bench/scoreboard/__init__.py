"""Users' jobs against the best that a user can get without Tilewright."""
