"""What a process needs of its host: files, credentials, a pulse and systemd."""
