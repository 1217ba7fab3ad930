"""What surrounds training: data in, policies out."""
