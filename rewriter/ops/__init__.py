"""One table of what each op is. A row describes a forward op; its gradient op's row is derived."""
