"""Users' jobs against their quickest rivals."""
