"""Commands that `gotl.cli.commands` names. Each parses options, calls the library and prints."""
