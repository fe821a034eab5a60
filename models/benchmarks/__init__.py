"""Programs that time doccc's libraries and builds, beside its peers."""
