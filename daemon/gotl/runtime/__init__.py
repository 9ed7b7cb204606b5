"""What a process needs of its host: files, credentials, a clock, a pulse and systemd."""
