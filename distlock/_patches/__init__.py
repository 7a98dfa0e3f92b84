"""All monkey patches of other libraries. docs/internals/design.md lists their targets."""
