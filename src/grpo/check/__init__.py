"""Audit a user's loss function (the "subject") against the known losses (the "members")."""
